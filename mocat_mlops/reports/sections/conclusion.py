"""The conclusion of a training, for its report, its MLflow run and the terminal."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from mocat_mlops.errors import format_count
from mocat_mlops.evaluation.assessment import Assessment
from mocat_mlops.evaluation.comparison import Comparison, Verdict
from mocat_mlops.evaluation.model_selection import Readiness, decide_readiness
from mocat_mlops.models.ensemble import Ensemble
from mocat_mlops.models.linear import ClinicalModel
from mocat_mlops.models.panel import Panel
from mocat_mlops.outcomes.classification.outcome import Classification
from mocat_mlops.reports.document.formatting import (
    capitalise_first,
    format_model_subject,
    join_words,
)
from mocat_mlops.reports.sections import common
from mocat_mlops.reports.sections.accepted_findings import format_accepted_findings
from mocat_mlops.reports.sections.added_value import format_added_value
from mocat_mlops.reports.sections.comparison_text import (
    describe_performance,
    describe_positive_class,
    get_key_metrics,
    get_ranking_metrics,
)
from mocat_mlops.reports.sections.omics_verdict import format_omics_verdicts
from mocat_mlops.reports.sections.sites import format_site_conclusion
from mocat_mlops.training.results import TrainingResult

MAX_METRIC_COLUMNS = 4
PROD_TEST_NOTE = (
    "The test for prod uses the calibration folds of the training patients, so its metrics can"
    " differ from those in the tables."
)
VALIDATION_REMINDER = (
    "Test the model on another cohort before anyone relies on it, with mocat evaluate."
)
STANDING_BY_VERDICT = {
    Verdict.BETTER: "Clearly ahead of it",
    Verdict.MIXED: "Clearly ahead in one metric, and clearly behind in another",
    Verdict.INCONCLUSIVE: "Not clearly different",
    Verdict.WORSE: "Clearly behind it",
}


@dataclass(frozen=True)
class Conclusion:
    results: TrainingResult
    versions: Mapping[str, str]  # of the registered models, by model name
    # by model name: the reason that it does not beat the null model
    null_model_failures: Mapping[str, str]

    @property
    def model_name(self) -> str:
        """The recommended model's name. The test rows do not influence the recommendation."""
        return self.results.decision.recommended_name

    @property
    def title(self) -> str:
        """The recommended model's display title."""
        return self.results.titles[self.model_name]

    @property
    def assessment(self) -> Assessment:
        """The recommended model's assessment."""
        return self.results.assessments[self.model_name]

    @property
    def readiness(self) -> Readiness:
        beats_null_model = self.model_name not in self.null_model_failures
        return decide_readiness(self.results.decision.is_above_chance, beats_null_model)

    @property
    def primary_metric_titles(self) -> str:
        """The metric that decides every comparison, for use in a sentence."""
        return common.format_primary_metrics(self.results.data.outcome)

    @property
    def standings(self) -> dict[str, Comparison]:
        """Each model's comparison with the recommended one, except the clinical model's.

        The clinical model is compared in the paragraph on added value.
        """
        standings = self.results.decision.standings
        return {name: standings[name] for name in standings if name != ClinicalModel.name}

    @cached_property
    def titled_assessments(self) -> dict[str, Assessment]:
        """The assessments by display title, for tables and plots, the recommended model's first."""
        assessments = {self.model_name: self.assessment, **self.results.assessments}
        return {self.results.titles[name]: assessment for name, assessment in assessments.items()}

    @property
    def metrics(self) -> list[str]:
        """The names of the metrics for a single table of all models."""
        outcome = self.results.data.outcome
        names = list(dict.fromkeys([*get_key_metrics(outcome), outcome.main_metric]))
        return names if len(names) <= MAX_METRIC_COLUMNS else get_ranking_metrics(outcome)

    @property
    def plotted_titles(self) -> list[str]:
        """The titles of the recommended model, of any panel, and of one model to compare with."""
        titles = self.results.titles
        other_names = (name for name in titles if name not in (self.model_name, Panel.name))
        comparator = ClinicalModel.name if ClinicalModel.name in titles else next(other_names, "")
        names = dict.fromkeys((self.model_name, comparator, Panel.name))
        return [titles[name] for name in names if name in titles]

    @property
    def patients_description(self) -> str:
        """A description of the patients on which the metrics were computed."""
        sample_count = int(self.results.assessed_mask.sum())
        sample_noun = common.get_sample_noun(self.results.cohort)
        if self.results.metric_prefix == "test":
            return format_count(sample_count, f"test {sample_noun}")
        description = f"{format_count(sample_count, sample_noun)}, by cross-validation"
        if self.results.data.primary_sites is not None:
            description += " that leaves whole sites out"
        return description

    @property
    def summary(self) -> list[str]:
        """Three sentences: the model to use, its performance, and whether the omics add."""
        added_values = self.results.decision.added_values.get(self.model_name, ())
        verdicts = {value.ablation.component.suffix: value.verdict for value in added_values}
        performance = describe_performance(self.assessment)
        for _, classification in self.assessment.outcome.find_components(Classification):
            if classification.threshold is not None:
                target = classification.sensitivity
                performance += f", at a threshold set for a sensitivity of {target:g}"
        if self.results.metric_prefix == "cv" and self.results.data.primary_sites is not None:
            performance += ", with prediction intervals for one new site"
        return [
            self._format_recommendation(),
            f"On {self.patients_description}, {performance}.",
            format_omics_verdicts(verdicts) if verdicts else VALIDATION_REMINDER,
        ]

    @cached_property
    def details(self) -> list[str]:
        """The paragraphs that give the evidence for `summary`."""
        return [
            " ".join(self._format_metric_notes()),
            *format_accepted_findings(self.results.cohort.accept),
            *format_site_conclusion(self.results, self.model_name),
            *self._format_added_value_paragraphs(),
            *self._format_panel_paragraph(),
            self._format_standings_paragraph(),
        ]

    @property
    def cautions(self) -> Iterator[str]:
        for title, assessment in self.titled_assessments.items():
            if warning := assessment.outcome.get_prediction_warning(assessment.predictions):
                yield f"{capitalise_first(format_model_subject(title))} {warning}."
        failure_sentences = []
        for model_name, reason in self.null_model_failures.items():
            if model_name != self.model_name:
                subject = capitalise_first(format_model_subject(self.results.titles[model_name]))
                failure_sentences.append(f"{subject} stays a candidate: {reason}.")
        if self.null_model_failures:
            yield " ".join([*failure_sentences, PROD_TEST_NOTE])
        yield (
            "These patients are all from the cohort that the models were developed on."
            f" {VALIDATION_REMINDER}"
        )

    def _format_recommendation(self) -> str:
        subject = f"{format_model_subject(self.title)} ({self.versions[self.model_name]})"
        if self.readiness is Readiness.NOT_READY:
            reason = self.null_model_failures[self.model_name]
            return (
                f"{capitalise_first(subject)} is not ready for use, and stays a candidate:"
                f" {reason}."
            )
        if self.readiness is Readiness.WEAK_EVIDENCE:
            return (
                f"{capitalise_first(subject)} beats the null model out of fold, so it can be prod,"
                " but the evidence is weak: test it further."
            )
        if ClinicalModel.name in self.results.decision.leading_names:
            return (
                f"{capitalise_first(subject)} is the selected candidate, but the clinical model is"
                " clearly ahead of it."
            )
        if self.model_name == Ensemble.name:
            return f"Use {subject}."
        return (
            f"Use {subject}: in cross-validation it is clearly ahead of the ensemble, judged by"
            f" {self.primary_metric_titles}."
        )

    def _format_metric_notes(self) -> Iterator[str]:
        assessment = self.assessment
        null_scores = common.score_null_model(
            assessment.outcome, self.results.cohort.y[self.results.assessed_mask]
        )
        is_above_chance = self.results.decision.is_above_chance
        titles = {metric: assessment.outcome.metrics[metric].title for metric in is_above_chance}
        scored_metrics = [
            metric for metric in titles if metric in assessment.estimates and metric in null_scores
        ]
        chance_level_titles = [
            titles[metric] for metric in scored_metrics if not is_above_chance[metric]
        ]
        yield "Brackets hold 95% intervals, unless another level is stated."
        yield from describe_positive_class(assessment.outcome)
        for _, classification in assessment.outcome.find_components(Classification):
            if classification.threshold is not None:
                yield (
                    f"Its threshold is a probability of {classification.threshold:.3g}, set for a"
                    f" sensitivity of {classification.sensitivity:g}."
                )
        if scored_metrics:
            scores_text = join_words(
                [f"{titles[metric]} {null_scores[metric]:z.3f}" for metric in scored_metrics]
            )
            yield f"The null model would give {scores_text}."
        if chance_level_titles:
            verb = "are" if len(chance_level_titles) > 1 else "is"
            yield f"Its {join_words(chance_level_titles)} {verb} not clearly above that."

    def _format_added_value(self, model_name: str) -> Iterator[str]:
        added_values = self.results.decision.added_values.get(model_name, ())
        outcome = self.results.assessments[model_name].outcome
        return format_added_value(added_values, outcome, self.results.titles[model_name])

    def _format_added_value_paragraphs(self) -> Iterator[str]:
        """Yield a paragraph for each component of the outcome."""
        for added_value in self.results.decision.added_values.get(self.model_name, ()):
            yield " ".join(format_added_value([added_value], self.assessment.outcome, self.title))

    def _format_panel_paragraph(self) -> Iterator[str]:
        if (panel := self.results.panel) and self.model_name != Panel.name:
            feature_count = format_count(len(panel.data.schema.columns), "feature")
            summary = (
                f"The panel ({self.versions[Panel.name]}) needs only {feature_count}:"
                f" {describe_performance(self.results.assessments[Panel.name])}."
            )
            if sentences := list(self._format_added_value(Panel.name)):
                summary += f" The following applies to the panel alone. {' '.join(sentences)}"
            yield summary

    def _format_standings_paragraph(self) -> str:
        metric, *other_metrics = self.results.decision.is_above_chance
        names_by_verdict = defaultdict(list)
        for model_name, comparison in self.standings.items():
            name = format_model_subject(self.results.titles[model_name])
            estimate = self.results.assessments[model_name].estimates.get(metric)
            if estimate and not other_metrics:
                name += f" ({estimate.value:z.3f})"
            names_by_verdict[comparison.verdict].append(name)
        subject = format_model_subject(self.title)
        sentences = [f"The other models compared with {subject}, by {self.primary_metric_titles}."]
        for verdict, standing in STANDING_BY_VERDICT.items():
            if names := names_by_verdict.get(verdict):
                sentences.append(f"{standing}: {join_words(names, len(names))}.")
        sentences += describe_linear_selection(self.results)
        return " ".join([*sentences, *self.explain_leading_models()])

    def explain_leading_models(self) -> Iterator[str]:
        """Yield a sentence for each model that is clearly ahead of the recommended model."""
        for model_name in self.results.decision.leading_names:
            if model_name == ClinicalModel.name:
                reason = "it is the reference for the omics, and is never the recommended model"
            elif model_name not in self.versions:
                reason = "it is a member of the ensemble, and is not a candidate itself"
            elif self.results.metric_prefix == "test":
                reason = (
                    "the choice was made without the test patients, to keep the test independent"
                )
            else:
                reason = "the choice went by each model's lead over the ensemble"
            leader = capitalise_first(format_model_subject(self.results.titles[model_name]))
            recommended = format_model_subject(self.title)
            yield f"{leader} was clearly ahead of {recommended}, but {reason}."


def describe_linear_selection(results: TrainingResult) -> Iterator[str]:
    """Yield the sentence that names the best linear model, if the training selected one."""
    for model in results.models:
        if model.alternatives:
            subject = format_model_subject(model.members[0].estimator.title)
            yield (
                f"The best linear model is {subject}, which has the lowest cross-validated loss"
                f" of the {len(model.alternatives)} candidates."
            )
