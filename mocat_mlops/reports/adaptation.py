"""The report of an adaptation: what was changed, and the model before and after."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mocat_mlops.adaptation.adapter import (
    DEFAULT_STRATEGY,
    FINE_TUNED_STRATEGY,
    TRAINING_MIX_STRATEGY,
    UNALIGNED_STRATEGY,
    AdaptedModel,
    Adapter,
)
from mocat_mlops.adaptation.fine_tuning import can_fine_tune
from mocat_mlops.adaptation.recalibration import MIN_CONFORMAL_ROWS
from mocat_mlops.errors import format_count
from mocat_mlops.evaluation.adaptation import AdaptationVerdict
from mocat_mlops.evaluation.assessment import Assessment
from mocat_mlops.evaluation.comparison import Verdict
from mocat_mlops.outcomes.base import Array, Outcome
from mocat_mlops.outcomes.classification.outcome import Classification
from mocat_mlops.reports.document.formatting import (
    capitalise_first,
    format_gain_with_interval,
    format_number,
    join_words,
)
from mocat_mlops.reports.document.html import Report, Section
from mocat_mlops.reports.sections import comparison_text
from mocat_mlops.reports.sections.input_drift import build_input_section
from mocat_mlops.reports.sections.performance import build_performance_sections
from mocat_mlops.scoring.drift_summary import FileDrift

BEFORE = "Before"
AFTER = "After"
SENTENCE_BY_STRATEGY = {
    DEFAULT_STRATEGY: "",
    FINE_TUNED_STRATEGY: "Training was continued, as cross-validation showed a gain.",
    TRAINING_MIX_STRATEGY: (
        "The labels showed that the whole difference in the means is the lab's."
    ),
    UNALIGNED_STRATEGY: "The labels showed that the shifted views do better left alone.",
}
PHRASE_BY_VERDICT = {
    Verdict.BETTER: "clearly better",
    Verdict.WORSE: "clearly worse",
    Verdict.MIXED: "clearly better in one metric, and clearly worse in another",
    Verdict.INCONCLUSIVE: "not clearly different",
}


class AdaptationReportInput(NamedTuple):
    parent: str
    cohort: str
    adapter: Adapter
    adapted: AdaptedModel
    outcome: Outcome  # the adapted model's
    stages: Mapping[str, tuple[Array, FileDrift]]  # by stage: all rows' predictions and drift
    assessments: Mapping[str, Assessment]  # by stage, on the labelled rows
    verdict: AdaptationVerdict
    mismatched_views: Sequence[str]  # whose features do not covary as in training
    notes: Sequence[str]


def describe_changes(adapter: Adapter, adapted: AdaptedModel) -> str:
    """Return a summary of the adaptation's steps, in at most 400 characters."""
    steps = []
    if adapted.alignments:
        steps.append(f"aligned {join_words(list(adapted.alignments), 12)}")
    if adapter.site.components:
        steps.append("recalibrated")
    if adapted.prevalence_intercepts is not None:
        steps.append("set to the prevalence")
    if adapted.strategy == FINE_TUNED_STRATEGY:
        steps.append("continued training")
    return "; ".join(steps)[:400] or "nothing"


def describe_gains(verdict: AdaptationVerdict, outcome: Outcome) -> str:
    """Return the differences from the parent that decided `verdict`, as a clause."""
    gains = {
        outcome.metrics[metric].title: format_gain_with_interval(gain, component.confidence_level)
        for component in (verdict.comparison.components if verdict.comparison else ())
        for metric, gain in (
            (component.primary_metric, component.primary_gain),
            (component.absolute_metric, component.absolute_gain),
        )
        if gain
    }
    clauses = [f"its {title} is {gain}" for title, gain in gains.items()]
    return join_words(clauses, len(clauses)) if clauses else "these patients are too few to compare"


def build_adaptation_report(adaptation: AdaptationReportInput) -> Report:
    site = adaptation.adapter.site
    view_rows = list(_iter_view_rows(adaptation))
    groups = site.groups[site.has_label]
    labelled_patients = format_count(len(set(groups)), "labelled patient")
    sections = [
        Section(
            "The views",
            table=[[*map(capitalise_first, view_rows[0])], *map(_format_cells, view_rows)],
        ),
        build_input_section({stage: drift for stage, (_, drift) in adaptation.stages.items()}),
    ]
    csv_tables = {"views.csv": view_rows}
    if assessments := adaptation.assessments:
        rows_description = f"{labelled_patients} (after: cross-validated)"
        models = {f"Model {stage.lower()}": assessment for stage, assessment in assessments.items()}
        sections = [
            *build_performance_sections(site.y, groups, {}, models, rows_description),
            *sections,
        ]
        metric_rows = [
            {"model": stage, **assessment.flatten_metrics("cv")}
            for stage, assessment in assessments.items()
        ]
        csv_tables = {"metrics.csv": metric_rows, **csv_tables}
    patients = format_count(len(set(site.groups)), "patient")
    description = f"{patients}, {len(set(groups)) or 'none'} labelled."
    conclusion = [
        " ".join(_describe_alignments(adaptation)),
        *_format_cautions(adaptation),
        " ".join(_describe_prediction_changes(adaptation)),
    ]
    conclusion += [*_describe_performance(adaptation, labelled_patients), *adaptation.notes]
    title = f"Adapting {adaptation.parent} to {adaptation.cohort}"
    return Report(title, description, conclusion, sections, csv_tables)


def _iter_view_rows(adaptation: AdaptationReportInput) -> Iterator[dict[str, Any]]:
    for view in adaptation.adapter.info.views:
        row: dict[str, Any] = {"view": view, "result": _describe_view_action(adaptation, view)}
        offset = scale = np.nan
        if alignment := adaptation.adapted.alignments.get(view):
            offset = alignment.typical_offset
            scale = alignment.typical_scale
        yield row | {"offset": offset, "scale": scale}


def _format_cells(row: Mapping[str, Any]) -> list[str]:
    return [cell if isinstance(cell, str) else format_number(cell) for cell in row.values()]


def _describe_view_action(adaptation: AdaptationReportInput, view: str) -> str:
    if view in adaptation.adapted.alignments:
        return "aligned"
    if view in adaptation.adapter.shifted_views:
        return "left alone, as the labels favour that"
    if view in adaptation.adapter.alignable_views:
        return "left alone, as a mix of patients explains it"
    if view in adaptation.adapter.info.shift:
        return "left alone, as too few of the patients have it"
    return "left alone, as its values mean the same at every lab"


def _describe_alignments(adaptation: AdaptationReportInput) -> Iterator[str]:
    if not adaptation.adapted.alignments:
        yield "Nothing needed aligning."
    parent_views = adaptation.adapter.parent.preprocessing.views
    adapted_views = adaptation.adapted.graph.preprocessing.views
    for row, parent_view, adapted_view in zip(
        _iter_view_rows(adaptation), parent_views, adapted_views, strict=True
    ):
        sentence = f"View '{row['view']}' was {row['result']}"
        if alignment := adaptation.adapted.alignments.get(row["view"]):
            sentence += (
                f": a typical feature by {row['offset']:.2f} standard deviations, and by a factor"
                f" of {row['scale']:.2g}"
            )
            if adapted_view.transform != parent_view.transform:
                sentence += (
                    f"; its transform is now '{adapted_view.transform}',"
                    f" and was '{parent_view.transform}'"
                )
            if absent_count := int((~alignment.is_measured).sum()):
                features = format_count(absent_count, "feature")
                sentence += f"; {features} that the site lacks will be ignored"
        yield f"{sentence}."


def _format_cautions(adaptation: AdaptationReportInput) -> Iterator[str]:
    if prevalence := adaptation.adapter.prevalence:
        yield f"The site's mix of patients was taken as given: {prevalence.description}."
    for view in adaptation.mismatched_views:
        yield (
            f"Caution: the features of '{view}' do not vary together as they did in training, which"
            " no alignment corrects. Are they out of order, or another assay's?"
        )


def _describe_prediction_changes(adaptation: AdaptationReportInput) -> Iterator[str]:
    before, drift = adaptation.stages[BEFORE]
    after, _ = adaptation.stages[AFTER]
    if drift.rejections:
        yield f"{adaptation.parent} refuses this cohort, so its metrics here are those of --force."
    is_scored = ~np.isnan(before + after).any(1)
    for component in adaptation.adapter.info.outcome.components:
        outcome = component.outcome
        outputs_before = before[is_scored, component.column_slice]
        outputs_after = after[is_scored, component.column_slice]
        if isinstance(outcome, Classification):
            adapted_outcome: Any = adaptation.outcome.components[0].outcome
            classes_before = outcome.predict_classes(outputs_before)
            classes_after = adapted_outcome.predict_classes(outputs_after)
            changed_count = np.sum(classes_before != classes_after)
            yield (
                f"{changed_count:,} of {format_count(len(classes_before), 'prediction')} changed:"
                f" from {outcome.summarise_targets(classes_before)}"
                f" to {outcome.summarise_targets(classes_after)}."
            )
        else:
            summary_before, summary_after = (
                f"{format_number(outputs.mean())} ± {format_number(outputs.std())}"
                for outputs in (outputs_before, outputs_after)
            )
            column = next(iter(outcome.output_columns))
            yield f"`{column}` was {summary_before} (mean ± SD), and is {summary_after}."


def _describe_performance(
    adaptation: AdaptationReportInput, labelled_patients: str
) -> Iterator[str]:
    if not adaptation.assessments:
        yield (
            "Without labels, it is not known how well it predicts at this site, nor whether its"
            " calibration and coverage hold there. Test it with `mocat evaluate`."
        )
        return
    before = adaptation.assessments[BEFORE]
    after = adaptation.assessments[AFTER]
    gains_clause = describe_gains(adaptation.verdict, after.outcome)
    yield " ".join(
        [
            f"On {labelled_patients} it is {PHRASE_BY_VERDICT[adaptation.verdict.verdict]}.",
            f"Before, {comparison_text.describe_performance(before)}.",
            f"After, {comparison_text.describe_performance(after)}.",
            *comparison_text.describe_positive_class(adaptation.outcome),
            f"{capitalise_first(gains_clause)}.",
            "Each prediction after adaptation is from an adaptation that was fitted, and chosen,"
            " without that patient. Only a threshold or the risk groups were then set on them all.",
        ]
    )
    sentences = ["It was recalibrated.", SENTENCE_BY_STRATEGY[adaptation.adapted.strategy]]
    if adaptation.adapted.strategy != FINE_TUNED_STRATEGY and can_fine_tune(
        adaptation.adapted.graph.head
    ):
        sentences.append(
            "Training was not continued, as cross-validation showed no clear gain from it."
        )
    if len(adaptation.adapter.site.y) < MIN_CONFORMAL_ROWS:
        sentences.append(f"Its coverage is not renewed, which takes {MIN_CONFORMAL_ROWS} labels.")
    yield " ".join(filter(None, sentences))
