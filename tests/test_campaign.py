import pytest


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.long
@pytest.mark.parametrize("kinds", [(), ["services"]])
def test_a_slice_of_the_fault_campaign(tmp_path, kinds):
    from campaign import Campaign  # It takes long to import, and CI only collects this test.

    done = Campaign(tmp_path, count=10, seed=1, kinds=kinds).run()
    assert (len(done.hits), done.findings) == (10, [])
