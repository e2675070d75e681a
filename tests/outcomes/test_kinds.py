"""The table of outcome kinds."""

from pkgutil import resolve_name

import pytest

from mocat_mlops.outcomes.base import Outcome
from mocat_mlops.outcomes.kinds import OUTCOME_KINDS
from mocat_mlops.outcomes.objective import Objective


@pytest.mark.parametrize("kind", OUTCOME_KINDS)
def test_import_paths_resolve_to_the_classes_of_the_kind(kind):
    assert resolve_name(OUTCOME_KINDS[kind].outcome_class).kind == kind
    assert issubclass(resolve_name(OUTCOME_KINDS[kind].objective_class), Objective)


def test_unknown_kind_raises_key_error():
    with pytest.raises(KeyError, match="ordinal"):
        Outcome.from_metadata({"outcome": "ordinal"})
