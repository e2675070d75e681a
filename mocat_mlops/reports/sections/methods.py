"""A methods paragraph for a paper, generated from what a training did."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mocat_mlops import __version__
from mocat_mlops.errors import format_count
from mocat_mlops.evaluation.omics_permutation import DONOR_COUNT
from mocat_mlops.evaluation.patient_data import PatientData
from mocat_mlops.models.ensemble import Ensemble
from mocat_mlops.outcomes.classification.outcome import Classification
from mocat_mlops.reports.document.formatting import (
    format_model_subject,
    format_title_in_sentence,
    join_words,
)
from mocat_mlops.reports.document.html import Section
from mocat_mlops.reports.plots.by_outcome import PLOT_MODULES
from mocat_mlops.reports.run_descriptions import MODEL_DESCRIPTIONS
from mocat_mlops.reports.sections import common
from mocat_mlops.reports.sections.accepted_findings import format_accepted_findings
from mocat_mlops.reports.sections.comparison_text import describe_positive_class
from mocat_mlops.reports.sections.conclusion import Conclusion, describe_linear_selection
from mocat_mlops.reports.sections.omics_verdict import format_omics_verdict
from mocat_mlops.reports.sections.statistics import describe_statistics
from mocat_mlops.settings.preprocessing import CORRECTION_DESCRIPTIONS, describe_transform
from mocat_mlops.training.results import TrainingResult
from mocat_mlops.training.trainer import TrainedModel

IMPUTATION_DESCRIPTIONS = {"median": "the median", "knn": "the nearest training patients"}
TEACHER_USE_BY_SETTING = {
    "teacher_weight": "a teacher for MOCAT's loss",
    "distance_axes": "further axes for the fused network's distances",
}


def build_methods_section(
    conclusion: Conclusion,
    assessed_patients: PatientData,
    preprocessing: Mapping[str, Mapping[str, Any]],
    seed: object,
) -> Section:
    is_cross_validated = conclusion.results.metric_prefix == "cv"
    sentences_by_paragraph = [
        _describe_data(conclusion.results, preprocessing),
        _describe_models(conclusion.results),
        _describe_evaluation(conclusion),
        [
            *describe_statistics(
                conclusion.assessment.outcome, assessed_patients, is_cross_validated
            ),
            f"The analysis used mocat_mlops {__version__}, with seed {seed}.",
        ],
    ]
    tripod_reminder = (
        "TRIPOD+AI also asks for what only you know: the setting and dates, who was eligible, how"
        " the outcome and the assays were measured and by whom, the reason for the sample size, and"
        " the ethical approval."
    )
    return Section("Methods, to paste", [*map(" ".join, sentences_by_paragraph), tripod_reminder])


def _describe_data(
    results: TrainingResult, preprocessing: Mapping[str, Mapping[str, Any]]
) -> Iterator[str]:
    cohort = results.cohort
    training_data = results.data
    sample_description = format_count(len(training_data.y), common.get_sample_noun(cohort))
    if len(set(training_data.groups)) < len(training_data.y):
        sample_description += f" from {len(set(training_data.groups)):,} patients or groups"
    outcome_summary = cohort.outcome.summarise_targets(training_data.y)
    yield f"Models were developed on {sample_description} ({outcome_summary})."
    yield from describe_positive_class(cohort.outcome)
    view_descriptions = [
        f"{view} ({view_settings['kept']:,} of"
        f" {format_count(len(cohort.schema.views[view]), 'feature')} kept;"
        f" {describe_transform(view_settings)})"
        for view, view_settings in preprocessing.items()
    ]
    yield f"The predictors were {join_words(view_descriptions, len(view_descriptions))}."
    yield from format_accepted_findings(cohort.accept)
    if cohort.shared_with:
        yield (
            "Only the features that a second cohort also has were considered, which was decided"
            " from their names alone."
        )
    imputation = " or ".join(
        dict.fromkeys(
            IMPUTATION_DESCRIPTIONS[view_settings["impute"]]
            for view_settings in preprocessing.values()
        )
    )
    yield (
        f"Features were filtered and standardised, and any missing values imputed from"
        f" {imputation}, within each training fold."
    )
    for view, view_settings in preprocessing.items():
        correction = view_settings["correction"]
        if correction == "align":
            yield (
                f"Each site's {view} was standardised by itself, without labels, and mapped onto"
                f" the scale of {view_settings['reference_site']}."
            )
        elif correction in CORRECTION_DESCRIPTIONS and correction != "none":
            description = CORRECTION_DESCRIPTIONS[correction]
            yield f"For the sites, {view} had a correction that {description}."


def _describe_models(results: TrainingResult) -> Iterator[str]:
    training_data = results.data
    outcome = training_data.outcome
    (ensemble,) = (model for model in results.models if model.estimator.name == Ensemble.name)
    member_descriptions = [
        MODEL_DESCRIPTIONS.get(
            member.estimator.name, format_title_in_sentence(member.estimator.title)
        )
        for member in ensemble.members
    ]
    member_list = "; ".join(member_descriptions)
    yield f"We fitted {member_list}; and an ensemble, which is their weighted mean."
    yield from _describe_teacher(ensemble.members)
    if results.cohort.clinical_views:
        blended_subjects = [
            format_model_subject(member.estimator.title)
            for member in ensemble.members
            if not member.estimator.protects_clinical
        ]
        yield (
            "The clinical variables had a separate, weaker penalty in the linear models, and"
            f" {join_words(blended_subjects)} were each averaged with the clinical model."
        )
    trial_counts = [
        f"{format_count(len(model.trials), 'trial')} for"
        f" {format_model_subject(model.estimator.title)}"
        for model in ensemble.members
        if len(model.trials) > 1
    ]
    if len(set(training_data.groups)) < len(training_data.y):
        fold_clause = ", with each group in one fold"
    else:
        fold_clause = ""
    loss_title = outcome.metrics[outcome.loss_metric].title
    fold_count = len(training_data.tuning_folds.folds)
    trial_clause = f" ({join_words(trial_counts)})" if trial_counts else ""
    yield (
        f"Hyperparameters and weights were chosen to minimise the {loss_title} in"
        f" {fold_count}-fold cross-validation{fold_clause}{trial_clause}."
        " The ensemble's weights were then shrunk towards equal weights."
    )
    for member in ensemble.members:
        if member.variants:
            subject = format_model_subject(member.estimator.title)
            yield f"The best {len(member.variants) + 1} trials of {subject} were averaged."
    yield from describe_linear_selection(results)
    calibration_methods = dict.fromkeys(
        PLOT_MODULES[component.outcome.kind].CALIBRATION_METHOD
        for component in outcome.components
        if component.outcome.kind in PLOT_MODULES
    )
    method_clause = f" by {' or '.join(calibration_methods)}" if calibration_methods else ""
    yield (
        "The models were refitted on all of these patients, and calibrated on out-of-fold"
        f" predictions{method_clause}."
    )
    if training_data.primary_sites is not None:
        yield (
            "The calibration used those folds together with folds that left whole sites out"
            f" ({len(set(training_data.primary_sites))} sites), which also set any threshold."
        )
    for _, classification in outcome.find_components(Classification):
        if classification.sensitivity:
            yield (
                "Each model's threshold was set on those predictions, for a sensitivity of"
                f" {classification.sensitivity:g}."
            )
    if results.panel:
        features = format_count(len(results.panel.data.schema.columns), "feature")
        yield (
            f"A panel of {features} was selected by"
            " recursive feature elimination with a ridge penalty (Guyon et al. 2002), repeated"
            " within every fold. Each of its features was transformed independently of the others."
        )


def _describe_teacher(members: Sequence[TrainedModel]) -> Iterator[str]:
    """Yield a sentence on the members whose selected settings use the linear teacher, if any."""
    uses = [
        use
        for member in members
        for setting, use in TEACHER_USE_BY_SETTING.items()
        if any(settings.get(setting) for settings in (member.settings, *member.variants))
    ]
    if uses:
        yield (
            "A ridge model and an elastic net with fixed penalties, refitted within each fold,"
            f" served as {join_words(uses)}."
        )


def _describe_evaluation(conclusion: Conclusion) -> Iterator[str]:
    results = conclusion.results
    assessment = conclusion.assessment
    if results.metric_prefix != "test" and results.data.primary_sites is not None:
        assessment = results.patient_fold_assessments[conclusion.model_name]
    resamples = f"{len(assessment.resampled[assessment.outcome.loss_metric]):,} bootstrap resamples"
    if results.metric_prefix == "test":
        # The description of a given split may hold a file name.
        is_random = results.split.description.startswith("holdout")
        split_kind = results.split.description if is_random else "a prespecified split"
        yield (
            f"Performance was measured once, on {conclusion.patients_description} that took"
            f" no part in model development ({split_kind}). The 95% intervals are from"
            f" {resamples}, or by Wilson's method for a proportion."
        )
    else:
        has_site_folds = results.data.primary_sites is not None
        scope = " at a known site" if has_site_folds else ""
        yield (
            f"No patients were held out. Performance{scope} and its 95% intervals were estimated by"
            " bootstrap bias-corrected cross-validation (Tsamardinos et al. 2018): in each of"
            f" {resamples} of the out-of-fold predictions, the hyperparameters, weights,"
            " calibration and any threshold were chosen again, and then evaluated on the"
            " out-of-bag patients."
        )
        if has_site_folds:
            yield (
                "Performance at a new site, which is the main result, was measured in the folds"
                " that left whole sites out, with the hyperparameters and weights fixed. Whole"
                " sites were resampled, and each interval was widened to a random-effects"
                " prediction interval."
            )
    yield (
        f"Models were compared on the same resamples, by {conclusion.primary_metric_titles}."
        " A difference was clear if its interval, Bonferroni-adjusted for the number of models and"
        " outcomes, excluded 0, and the error of the absolute predictions did not clearly"
        " contradict it."
    )
    candidates = join_words(
        [
            format_model_subject(results.titles[name])
            for name in results.candidates
            if name != Ensemble.name
        ]
    )
    selected = (
        "none" if conclusion.model_name == Ensemble.name else format_model_subject(conclusion.title)
    )
    yield (
        f"The ensemble was to be the final model unless one of the other candidates ({candidates})"
        f" was clearly better in cross-validation, and {selected} was."
    )
    if results.metric_prefix == "cv":
        has_inflation = bool(results.decision.added_values)
    else:
        has_inflation = results.data.primary_sites is None
    if has_inflation:
        yield (
            "Intervals of differences between fixed out-of-fold predictions were widened by a"
            " factor of √2, for the overlap of the folds."
        )
    yield from conclusion.explain_leading_models()
    if added_values := results.decision.added_values.get(conclusion.model_name):
        yield (
            "The added value of the omics was what the final model lost when its predictions were"
            f" averaged over {DONOR_COUNT} permutations of the omics among patients. It was claimed"
            " only if that loss and the lead over the clinical model were both clear, with"
            " intervals widened for the number of candidates and outcomes."
        )
        for added_value in added_values:
            yield format_omics_verdict(added_value.verdict, added_value.ablation.component.suffix)
