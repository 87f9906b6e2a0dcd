import pytest
from campaign import campaign


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.long
def test_a_slice_of_the_fault_campaign(tmp_path):
    hits, findings = campaign(tmp_path, count=5, seed=1)
    assert (len(hits), findings) == (5, [])
