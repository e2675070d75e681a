"""The table of questions and answers that opens a training report. It only formats decisions."""

from collections.abc import Iterator, Sequence

from mocat_mlops.evaluation.added_value import OmicsVerdict
from mocat_mlops.evaluation.comparison import ComponentComparison, Verdict
from mocat_mlops.evaluation.model_selection import Readiness
from mocat_mlops.outcomes.base import OutcomeComponent
from mocat_mlops.reports.document.formatting import (
    capitalise_first,
    format_confidence_level,
    format_estimate,
    format_model_subject,
    join_words,
)
from mocat_mlops.reports.sections.accepted_findings import format_accepted_findings
from mocat_mlops.reports.sections.conclusion import Conclusion

MAX_LISTED_COMPONENTS = 3
ANSWER_BY_READINESS = {
    Readiness.READY: "Yes",
    Readiness.WEAK_EVIDENCE: "Yes, on weak evidence",
    Readiness.NOT_READY: "No",
}
ANSWER_BY_OMICS_VERDICT = {
    OmicsVerdict.ADDS: "Yes",
    OmicsVerdict.HARMS: "No, they harm",
    OmicsVerdict.INCONCLUSIVE: "Not shown",
}

Row = list[str]  # a question, its answer and the evidence


def build_verdict_table(conclusion: Conclusion) -> list[Row]:
    accepted_findings = format_accepted_findings(conclusion.results.cohort.accept)
    return [
        ["Question", "Answer", "Evidence"],
        *_iter_chance_rows(conclusion),
        *_iter_added_value_rows(conclusion),
        _build_standing_row(conclusion),
        *_iter_site_rows(conclusion),
        [
            "Can it be prod?",
            ANSWER_BY_READINESS[conclusion.readiness],
            capitalise_first(
                conclusion.null_model_failures.get(
                    conclusion.model_name, "it beats the null model out of fold"
                )
            ),
        ],
        *(["Were the data checks overridden?", "Yes", text] for text in accepted_findings),
        ["Is it validated on another cohort?", "Not yet", "Use mocat evaluate"],
    ]


def _iter_component_rows(
    question: str, components: Sequence[OutcomeComponent], cells: Sequence[tuple[str, str]]
) -> Iterator[Row]:
    """Yield a row for each component's answer and evidence, or for each answer if they are many."""
    names = [component.suffix[1:] for component in components]
    if len(names) <= MAX_LISTED_COMPONENTS:
        for name, (answer, evidence) in zip(names, cells, strict=True):
            yield [f"{question}, for {name}?" if name else f"{question}?", answer, evidence]
        return
    names_by_answer: dict[str, list[str]] = {}
    for name, (answer, _) in zip(names, cells, strict=True):
        names_by_answer.setdefault(answer, []).append(name)
    for answer, answer_names in names_by_answer.items():
        count_text = f"{answer}, for {len(answer_names)} of {len(names)}"
        yield [f"{question}?", count_text, join_words(answer_names)]


def _iter_chance_rows(conclusion: Conclusion) -> Iterator[Row]:
    assessment = conclusion.assessment
    components = assessment.outcome.components
    decisions = conclusion.results.decision.is_above_chance.items()
    cells = []
    for component, (metric, is_above_chance) in zip(components, decisions, strict=True):
        _, chance_level = component.outcome.chance_level
        title = component.outcome.metrics[component.outcome.primary_metric].title
        estimate = format_estimate(assessment.estimates.get(metric))
        evidence = f"{title} {estimate}, where chance is {chance_level:g}"
        cells.append(("Yes" if is_above_chance else "Not shown", evidence))
    question = f"Is {format_model_subject(conclusion.title)} better than chance"
    return _iter_component_rows(question, components, cells)


def _iter_added_value_rows(conclusion: Conclusion) -> Iterator[Row]:
    added_values = conclusion.results.decision.added_values.get(conclusion.model_name, ())
    cells = [
        (
            ANSWER_BY_OMICS_VERDICT[added_value.verdict],
            f"{_format_metric_title(added_value.ablation)}"
            f" {_format_gain(added_value.against_clinical)} over the clinical model, and"
            f" {_format_gain(added_value.ablation)} over itself without the omics",
        )
        for added_value in added_values
    ]
    components = [added_value.ablation.component for added_value in added_values]
    return _iter_component_rows("Do the omics add to the clinical variables", components, cells)


def _format_metric_title(comparison: ComponentComparison) -> str:
    outcome = comparison.component.outcome
    return outcome.metrics[outcome.primary_metric].title


def _format_gain(comparison: ComponentComparison) -> str:
    level = format_confidence_level(comparison.confidence_level)
    gain = format_estimate(comparison.primary_gain, "+z.3f")
    return gain if level == "95%" else gain.replace("(", f"({level} interval: ")


def _build_standing_row(conclusion: Conclusion) -> Row:
    results = conclusion.results
    leaders = [
        format_model_subject(results.titles[name]) for name in results.decision.leading_names
    ]
    evidence = f"Paired differences in {conclusion.primary_metric_titles}"
    answer = f"Yes: {join_words(leaders)}" if leaders else "No"
    return ["Is another model clearly ahead?", answer, evidence]


def _iter_site_rows(conclusion: Conclusion) -> Iterator[Row]:
    results = conclusion.results
    name = conclusion.model_name
    if name not in results.known_site_estimates:
        return
    outcome = conclusion.assessment.outcome
    metric = outcome.primary_metric
    is_worse = results.compare_sites(name).verdict is Verdict.WORSE
    yield [
        "Is it worse at a new site?",
        "Yes" if is_worse else "Not shown",
        f"{outcome.metrics[metric].title}"
        f" {format_estimate(results.new_site_estimates[name].get(metric))} at a new site, and"
        f" {format_estimate(results.known_site_estimates[name].get(metric))} at a known one",
    ]
