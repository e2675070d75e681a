"""The paragraphs on one cohort of a validation: each model's evidence, and its input."""

from collections.abc import Iterator

from mocat_mlops.data.core.ledger import format_strata
from mocat_mlops.errors import format_count, format_list
from mocat_mlops.evaluation.transfer import MIN_PATIENTS
from mocat_mlops.outcomes.regression.outcome import Regression
from mocat_mlops.reports.document.formatting import (
    format_estimate,
    format_gain_with_interval,
    format_number,
    join_words,
)
from mocat_mlops.reports.sections import comparison_text
from mocat_mlops.reports.sections.input_drift import describe_drift, describe_imputation
from mocat_mlops.reports.sections.transfer import format_transfer
from mocat_mlops.reports.validation_results import ValidatedComparator, ValidatedModel, Validation
from mocat_mlops.scoring.drift_summary import format_adaptation_hint

MAX_LISTED_FEATURES = 10


def describe_validation(validation: Validation) -> Iterator[str]:
    """Yield the paragraphs on every model and comparator, and on the samples left out."""
    for label, model in validation.models.items():
        yield from _describe_model(validation, label, model)
    (reference_label, reference), *other_models = validation.models.items()
    for label, model in other_models:
        if difference := comparison_text.format_difference(model.assessment, reference.assessment):
            yield f"Compared with {reference_label}, {label}'s {difference}."
    for label, score in validation.scores.items():
        if score:
            yield " ".join(_describe_score(label, score, reference_label))
    yield from describe_comparator_inputs(validation)
    yield from comparison_text.describe_positive_class(validation.outcome)
    if validation.left_out:
        reasons = []
        for reason, samples in validation.left_out.items():
            counts = format_strata(samples, validation.strata)
            reasons.append(f"{len(samples):,} {reason}" + (f" ({counts})" if counts else ""))
        yield f"Samples left out: {'; '.join(reasons)}."
    yield from validation.input_notes


def describe_comparator_inputs(validation: Validation) -> Iterator[str]:
    """Yield a sentence for each problem of a comparator or a horizon in this cohort."""
    cohort = validation.cohort
    for label, clinical in validation.clinical_models.items():
        if clinical is None:
            yield f"{label} is not compared in {cohort}, which lacks the clinical variables."
            continue
        if clinical.absent_features:
            features = format_list(clinical.absent_features, MAX_LISTED_FEATURES)
            yield f"{cohort} lacks {features}, which {label} imputes."
        if clinical.empty_row_count:
            samples = format_count(clinical.empty_row_count, "sample")
            yield f"In {cohort}, {label} predicts its average for {samples} with no clinical value."
    for label, score in validation.scores.items():
        if score is None:
            yield f"{label} is not tested in {cohort}: under {MIN_PATIENTS} patients have a score."
        else:
            yield from _describe_score_input(label, score, cohort)
    if validation.unsupported_horizons:
        horizons = join_words([f"{horizon:g}" for horizon in validation.unsupported_horizons])
        yield f"{cohort} has no metrics at {horizons}, which is past its follow-up."


def _describe_model(validation: Validation, label: str, model: ValidatedModel) -> Iterator[str]:
    cohort = validation.cohort
    for transfer in model.transfer:
        yield format_transfer(label, cohort, model.assessment, transfer, validation.coverage)
    if not model.has_omics:
        yield f"{label} takes only clinical variables, so this says nothing about the omics."
    sentences = []
    if model.aligned_views:
        views = join_words([f"'{view}'" for view in model.aligned_views])
        sentences.append(
            f"For this evaluation only, {views} of {label} was aligned to {cohort}, without its"
            " labels. To score as here, register that model with `mocat adapt --no-labels"
            " --prevalence training`."
        )
    elif model.aligned_views is not None:
        sentences.append(f"No view of {label} was aligned to {cohort}, as none had shifted.")
    sentences += [describe_imputation(model.drift), *describe_drift(model.drift)]
    shifted_views = [*model.drift.rejections, *model.drift.shifts]
    if shifted_views and model.aligned_views is None:
        sentences.append(format_adaptation_hint(model.info, label, *shifted_views).strip())
    yield " ".join(sentences)


def _describe_score(label: str, score: ValidatedComparator, model_label: str) -> Iterator[str]:
    (evidence,) = score.evidence
    outcome = score.assessment.outcome
    title = outcome.metrics[outcome.primary_metric].title
    estimate = evidence.estimates.get(outcome.primary_metric)
    yield f"The score {label} was not refitted: its {title} is {format_estimate(estimate)}."
    if (correlation := score.assessment.diagnostics.get("spearman")) is not None:
        yield (
            "That takes it as a prediction in the outcome's unit. On any scale, its rank"
            f" correlation with the outcome is {format_number(correlation)}."
        )
    if evidence.clinical_gain:
        gain = format_gain_with_interval(evidence.clinical_gain)
        yield f"Compared with the clinical model, it is {gain}."
    if evidence.model_gain:
        gain = format_gain_with_interval(evidence.model_gain)
        yield f"Compared with it, {model_label} is {gain}."


def _describe_score_input(label: str, score: ValidatedComparator, cohort: str) -> Iterator[str]:
    outcome = score.assessment.outcome
    metric, chance_level = outcome.chance_level
    estimate = score.assessment.estimates.get(metric)
    if estimate and estimate.high < chance_level and not isinstance(outcome, Regression):
        meaning = f"'{outcome.positive_class}'" if outcome.positive_class else "a higher risk"
        yield f"In {cohort}, {label} is clearly below chance. A higher score must mean {meaning}."
    if coverage := score.signature_coverage:
        if absent_features := coverage.absent_features:
            yield (
                f"{cohort} lacks {len(absent_features):,} of the {coverage.feature_count:,}"
                f" features of {label} ({format_list(absent_features, 3)}), which have"
                f" {coverage.absent_weight:.1%} of its absolute coefficients and are omitted."
            )
        if coverage.imputed_fraction:
            yield (
                f"In {cohort}, {max(coverage.imputed_fraction, 0.001):.1%} of the values of"
                f" {label} are missing, and are replaced by the cohort's medians."
            )
    if score.empty_row_count:
        samples = format_count(score.empty_row_count, "sample")
        yield f"In {cohort}, {label} has no score for {samples}, so it is tested on the others."
