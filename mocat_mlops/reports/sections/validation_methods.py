"""The methods paragraph of a validation, for a paper."""

from collections.abc import Iterator

import mocat_mlops
from mocat_mlops.evaluation.intervals import BOOTSTRAP_RESAMPLE_COUNT
from mocat_mlops.evaluation.patient_data import PatientData
from mocat_mlops.outcomes.survival.outcome import Survival
from mocat_mlops.reports.document.formatting import join_words
from mocat_mlops.reports.document.html import Section
from mocat_mlops.reports.run_descriptions import MODEL_DESCRIPTIONS
from mocat_mlops.reports.sections.statistics import describe_statistics
from mocat_mlops.reports.sections.validation_wording import get_primary_title
from mocat_mlops.reports.validation_results import ValidationStudy

MAX_LISTED_NAMES = 30
META_ANALYSIS_METHOD = (
    "Cohorts were pooled by random-effects meta-analysis with restricted maximum likelihood, with"
    " standard errors from the 95% intervals. Metrics from 0 to 1 were pooled on the logit scale,"
    " and gains and other metrics as they are. Intervals are Hartung and Knapp's for three or more"
    " cohorts with a between-cohort variance above zero, and otherwise Wald's. Prediction"
    " intervals use Student's t with one degree of freedom fewer than the cohorts. Heterogeneity is"
    " given as I², as the between-cohort standard deviation τ on the scale of the pooling, and by"
    " Cochran's Q test; with few cohorts, all three are imprecise."
)


def build_validation_methods_section(study: ValidationStudy, patients: PatientData) -> Section:
    """`patients` has the rows of every cohort."""
    sentences_by_paragraph = [
        _describe_design(study),
        _describe_comparisons(study),
        describe_statistics(study.first.outcome, patients),
        [
            *([META_ANALYSIS_METHOD] if study.is_pooled else []),
            f"The analysis used mocat_mlops {mocat_mlops.__version__}.",
        ],
    ]
    return Section("Methods", list(filter(None, map(" ".join, sentences_by_paragraph))))


def _describe_design(study: ValidationStudy) -> Iterator[str]:
    first = study.first
    for label, model in first.models.items():
        provenance = model.info.provenance
        kind = MODEL_DESCRIPTIONS.get(model.info.kind, "a model")
        adaptation = f", and adapted to {name}" if (name := provenance.get("adapted_to")) else ""
        dataset = provenance["dataset"]
        yield f"The model {label} is {kind}, trained on the data set '{dataset}'{adaptation}."
    cohorts = [f"{item.cohort} ({item.patients_description})" for item in study.validations]
    subject = "It was" if len(first.models) == 1 else "They were"
    yield f"{subject} applied without refitting to {join_words(cohorts, MAX_LISTED_NAMES)}."
    if any(model.aligned_views for item in study.validations for model in item.models.values()):
        yield (
            "In each cohort, the features of every shifted assay were first aligned to their"
            " training means and standard deviations, using no outcome. This assumes a case mix"
            " like that of training."
        )


def _describe_comparisons(study: ValidationStudy) -> Iterator[str]:
    first = study.first
    models = [model for item in study.validations for model in item.models.values()]
    titles = list(dict.fromkeys(map(get_primary_title, first.outcome.components)))
    yield (
        f"Models were compared by {join_words(titles)}, with 95% percentile intervals from"
        f" {BOOTSTRAP_RESAMPLE_COUNT:,} bootstrap resamples of the patients. Differences are"
        " paired, on the same resamples."
    )
    transfers = [item for model in models for item in model.transfer if item.added_value]
    if any(transfer.has_clinical_model for transfer in transfers):
        yield (
            "The comparator was a linear model of the clinical variables, fitted to the same"
            " training patients."
        )
    if not all(transfer.has_clinical_model for transfer in transfers):
        yield (
            "Without a clinical model, the comparator was the regression of a model's predictions"
            " on the clinical variables."
        )
    if transfers:
        yield (
            "Added value required a clear gain both over the comparator and over the same model"
            " with the omics permuted between patients."
        )
    if first.scores:
        yield (
            f"The published scores ({join_words(list(first.scores), MAX_LISTED_NAMES)}) were not"
            " refitted or aligned. A signature's coefficients were applied to the values as"
            " supplied, omitting absent features and imputing the cohort's median."
        )
        if isinstance(first.outcome, Survival):
            yield "A published score's risk groups are its tertiles among the tested patients."
