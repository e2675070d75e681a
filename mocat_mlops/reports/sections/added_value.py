"""Sentences on the added value of the omics."""

from collections.abc import Iterator, Sequence

from mocat_mlops.evaluation.added_value import ComponentAddedValue
from mocat_mlops.evaluation.comparison import ComponentComparison, Verdict
from mocat_mlops.outcomes.base import Outcome
from mocat_mlops.reports.document.formatting import format_gain_with_interval, format_model_subject
from mocat_mlops.reports.sections.omics_verdict import format_omics_verdict


def format_added_value(
    added_values: Sequence[ComponentAddedValue], outcome: Outcome, title: str
) -> Iterator[str]:
    """Yield the sentences on the model named `title`."""
    subject = format_model_subject(title)
    for added_value in added_values:
        ablation = added_value.ablation
        against_clinical = added_value.against_clinical
        yield format_omics_verdict(added_value.verdict, ablation.component.suffix)
        if gains := _format_gains(ablation, outcome):
            yield f"Compared with the same model without the omics, {subject}'s {gains}."
        if gains := _format_gains(against_clinical, outcome):
            yield f"Compared with the clinical model, its {gains}."
        if against_clinical.verdict is Verdict.BETTER and ablation.verdict is not Verdict.BETTER:
            yield "That lead may come from how it uses the clinical variables."
        if ablation.verdict is Verdict.BETTER and against_clinical.verdict is Verdict.INCONCLUSIVE:
            yield "So it uses the omics, but is not clearly ahead of the clinical model."
        if against_clinical.verdict is Verdict.WORSE:
            yield "The clinical model is clearly ahead of it."


def _format_gains(comparison: ComponentComparison, outcome: Outcome) -> str:
    gains = {
        comparison.primary_metric: comparison.primary_gain,
        comparison.absolute_metric: comparison.absolute_gain,
    }
    clauses = []
    for metric, gain in gains.items():
        if gain:
            gain_text = format_gain_with_interval(gain, comparison.confidence_level)
            clauses.append(f"{outcome.metrics[metric].title} is {gain_text}")
    return ", and its ".join(clauses)
