"""The text of promotion checks. `evaluation/promotion.py` makes every decision."""

from collections.abc import Sequence

from mocat_mlops.evaluation.promotion import MetricCheck, RuleResult
from mocat_mlops.evaluation.transfer import ComponentTransfer
from mocat_mlops.reports.sections.transfer import summarize_transfer


def format_checks(checks: Sequence[MetricCheck]) -> str:
    """Describe `checks`, failed ones first."""
    descriptions = []
    for check in sorted(checks, key=lambda check: check.result is not RuleResult.FAILED):
        component = check.component
        change, low, high = check.change
        prefix = f"{component.suffix[1:]}: " if component.suffix else ""
        descriptions.append(
            f"{prefix}{check.score:z.3f} against prod's {check.reference_score:z.3f}, and the"
            f" paired change is {change:+z.3f} ({low:+z.3f} to {high:+z.3f})"
        )
    return "; ".join(descriptions)


def format_transfers(transfers: Sequence[ComponentTransfer]) -> str:
    """Describe each component's transfer verdict, briefly enough for the alias history."""
    descriptions = []
    for transfer in transfers:
        suffix = transfer.component.suffix
        prefix = f"{suffix[1:]}: " if suffix else ""
        descriptions.append(prefix + summarize_transfer(transfer))
    return "; ".join(descriptions)
