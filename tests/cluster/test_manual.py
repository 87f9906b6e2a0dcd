"""The manual's pages for Slurm do what they say."""

import manual
import pytest

pytestmark = pytest.mark.cluster


@pytest.mark.timeout(600)
@pytest.mark.parametrize("page", manual.FOR_SLURM)
def test_a_page_prints_what_it_shows(project, page):
    assert manual.play(manual.with_examples(project), page)
