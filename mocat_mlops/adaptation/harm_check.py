"""Whether an alignment without labels is no worse than the parent, whatever the site's mix."""

from collections.abc import Iterable

from mocat_mlops.adaptation.prevalence import format_prevalence_usage
from mocat_mlops.errors import MocatError
from mocat_mlops.outcomes.base import Array, Outcome

MAX_REGRET = 0.01  # in nats per patient


class InseparableShiftError(MocatError):
    """The site's shift cannot be separated from its mix of patients."""

    def __init__(self, outcome: Outcome, view_names: Iterable[str]) -> None:
        views = " and ".join(f"'{name}'" for name in view_names)
        quantity = outcome.distribution_title
        super().__init__(
            f"Without labels, the shift in {views} cannot be separated from a different {quantity}"
            " at the site, so aligning could make the predictions worse. Nothing was changed or"
            " registered. Adapt with labels for some of the patients; or give"
            f" {format_prevalence_usage(outcome)}."
        )


def is_harmless(
    outcome: Outcome, candidate: Array, parent: Array, expectations: Iterable[Array]
) -> bool:
    """Return whether `candidate` loses at most `MAX_REGRET` to `parent` under every expectation.

    All are predictions for the site's rows. Each of `expectations` is what would be correct under
    one plausible mix. Every component of `outcome` is judged separately.
    """
    for expected in expectations:
        for component in outcome.components:
            candidate_loss, parent_loss = (
                component.outcome.objective.compute_expected_loss(
                    expected[:, component.column_slice], predictions[:, component.column_slice]
                )
                for predictions in (candidate, parent)
            )
            # `parent_loss` is NaN if the parent's transform cannot take the values.
            if candidate_loss > parent_loss + MAX_REGRET:
                return False
    return True
