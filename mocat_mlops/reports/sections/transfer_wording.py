"""The phrases of a transfer verdict that depend on the kind of outcome."""

from dataclasses import dataclass
from math import exp
from typing import Any, ClassVar

from mocat_mlops.errors import format_count
from mocat_mlops.evaluation.intervals import Estimate
from mocat_mlops.outcomes.base import Outcome
from mocat_mlops.outcomes.classification.outcome import Classification
from mocat_mlops.outcomes.survival.outcome import Survival
from mocat_mlops.reports.document.formatting import format_estimate


@dataclass(frozen=True)
class TransferWording[Kind: Outcome]:
    """The phrases for regression, and for any other kind that is not in `WORDING_CLASSES`."""

    outcome: Kind

    null_model_title: ClassVar[str] = "mean"

    def describe_constant_outcome(self, event_count: int) -> str:
        """Return why labels without variation define no metric, as a clause."""
        return "they all have one outcome"

    def format_event_count(self, event_count: int) -> str:
        """Return `event_count`, a result of `Outcome.count_events`, with what it counts."""
        return f"{event_count} outside the commonest value"

    def format_metric_title(self, metric: str) -> str:
        """Return the title of `metric`, in which the model is compared with the null model."""
        return self.outcome.metrics[metric].title

    def describe_intercept(self, intercept: Estimate) -> tuple[str, str]:
        """Return two clauses: the calibration `intercept`, and its effect on the predictions."""
        subject = "predictions"
        if positive_class := self.outcome.positive_class:
            subject = f"probabilities of '{positive_class}'"
        return (
            f"its calibration intercept is {format_estimate(intercept)}",
            f"its {subject} are too {'low' if intercept.value > 0 else 'high'}",
        )


class ClassificationWording(TransferWording[Classification]):
    null_model_title = "class frequencies"

    def format_event_count(self, event_count: int) -> str:
        return f"{event_count} outside the commonest class"


class SurvivalWording(TransferWording[Survival]):
    null_model_title = "Kaplan-Meier curve"

    def describe_constant_outcome(self, event_count: int) -> str:
        if event_count:
            return super().describe_constant_outcome(event_count)
        return "none of them had the event"

    def format_event_count(self, event_count: int) -> str:
        return format_count(event_count, "event")

    def format_metric_title(self, metric: str) -> str:
        title = super().format_metric_title(metric)
        return f"{title} up to {self.outcome.horizon:g} {self.outcome.resolved_time_unit}".rstrip()

    def describe_intercept(self, intercept: Estimate) -> tuple[str, str]:
        ratio = format_estimate([exp(log_ratio) for log_ratio in intercept], ".2f")
        return (
            f"there were {ratio} times as many events as it expected",
            f"its survival probabilities are too {'high' if intercept.value > 0 else 'low'}",
        )


# Keyed by `Outcome.kind`.
WORDING_CLASSES: dict[str, type[TransferWording[Any]]] = {
    Classification.kind: ClassificationWording,
    Survival.kind: SurvivalWording,
}


def get_wording(outcome: Outcome) -> TransferWording[Any]:
    """Return the phrases for `outcome`, which is one component."""
    return WORDING_CLASSES.get(outcome.kind, TransferWording)(outcome)
