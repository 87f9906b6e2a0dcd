"""All that the core calls of the studies."""

from typing import Any

from orchestrate.studies.ancestry import Ancestry
from orchestrate.studies.each_parent import with_stand_in_choices
from orchestrate.studies.growing import Growth
from orchestrate.studies.lineage import inherited_overrides, with_program

__all__ = ["Ancestry", "Growth", "inherited_overrides", "search_sweeper", "with_program", "with_stand_in_choices"]


def search_sweeper(*arguments: Any) -> Any:
    from orchestrate.studies.search.sweeper import SearchSweeper  # Optuna is an extra.

    return SearchSweeper(*arguments)
