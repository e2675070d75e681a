"""Every decision of a training, made once. Reports, model cards and the terminal only format it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mocat_mlops.evaluation.added_value import (
    CROSS_VALIDATION_VARIANCE_INFLATION,
    ComponentAddedValue,
    decide_added_value,
)
from mocat_mlops.evaluation.assessment import Assessment
from mocat_mlops.evaluation.comparison import Comparison, Verdict, compare_models
from mocat_mlops.evaluation.model_selection import check_above_chance, select_model


@dataclass(frozen=True)
class TrainingEvidence:
    """The mappings are keyed by model name."""

    default_name: str
    candidates: Mapping[str, Assessment]  # the models to register, on the training rows
    training_group_count: int
    assessments: Mapping[str, Assessment]  # all models, on the test rows or cross-validated
    assessed_group_count: int
    is_cross_validated: bool
    clinical_name: str
    # Each candidate with and without the omics. It is empty if there is no clinical view.
    ablations: Mapping[str, tuple[Assessment, Assessment]]
    # False if `candidates` resample fixed out-of-fold predictions, whose intervals are too narrow.
    are_candidates_bias_corrected: bool = True


@dataclass(frozen=True)
class TrainingDecision:
    recommended_name: str
    is_above_chance: Mapping[str, bool]  # the recommended model's, by primary metric
    standings: Mapping[str, Comparison]  # each other model against the recommended one
    added_values: Mapping[str, Sequence[ComponentAddedValue]]  # by model name

    @property
    def leading_names(self) -> list[str]:
        """The models that are clearly ahead of the recommended one."""
        return [
            name
            for name, comparison in self.standings.items()
            if comparison.verdict is Verdict.BETTER
        ]


def decide_training(evidence: TrainingEvidence) -> TrainingDecision:
    """Select the model to recommend, compare the others with it, and test the omics' added value.

    The recommendation depends only on `evidence.candidates`, and never on test rows.
    """
    default = evidence.candidates[evidence.default_name]
    # The selection and the standings share one adjustment, so that they agree on the same rows.
    test_count = len(evidence.assessments.keys() - {evidence.clinical_name}) - 1
    inflation = 1 if evidence.are_candidates_bias_corrected else CROSS_VALIDATION_VARIANCE_INFLATION
    challengers = {
        model_name: compare_models(
            assessment, default, test_count, inflation, evidence.training_group_count
        )
        for model_name, assessment in evidence.candidates.items()
        if model_name != evidence.default_name
    }
    recommended_name = select_model(challengers, evidence.default_name)
    recommended = evidence.assessments[recommended_name]
    group_count = evidence.assessed_group_count
    clinical_test_count = _count_added_value_tests(evidence, recommended_name)
    standings = {
        model_name: compare_models(
            assessment,
            recommended,
            clinical_test_count if model_name == evidence.clinical_name else test_count,
            group_count=group_count,
        )
        for model_name, assessment in evidence.assessments.items()
        if model_name != recommended_name
    }
    return TrainingDecision(
        recommended_name,
        check_above_chance(recommended, group_count),
        standings,
        {
            model_name: _compute_added_value(evidence, model_name)
            for model_name in evidence.ablations
        },
    )


def _count_added_value_tests(evidence: TrainingEvidence, model_name: str) -> int:
    """Return the number of added-value tests that share the error rate of `model_name`.

    The default model is tested at 2.5%, and the other candidates share another 2.5%. The rate of
    any false claim is therefore at most 5%, whichever model is recommended.
    """
    return 1 if model_name == evidence.default_name else len(evidence.candidates) - 1


def _compute_added_value(
    evidence: TrainingEvidence, model_name: str
) -> Sequence[ComponentAddedValue]:
    test_count = _count_added_value_tests(evidence, model_name)
    inflation = CROSS_VALIDATION_VARIANCE_INFLATION if evidence.is_cross_validated else 1
    group_count = evidence.assessed_group_count
    assessment = evidence.assessments[model_name]
    clinical = evidence.assessments[evidence.clinical_name]
    with_omics, without_omics = evidence.ablations[model_name]
    return decide_added_value(
        compare_models(with_omics, without_omics, test_count, inflation, group_count),
        compare_models(assessment, clinical, test_count, group_count=group_count),
        check_above_chance(assessment, group_count),
    )
