"""A trained model's predictions without its omics, for the decision on their added value."""

from mocat_mlops.evaluation.omics_permutation import average_over_donors
from mocat_mlops.models.permuted_folds import replace_omics
from mocat_mlops.outcomes.base import Array
from mocat_mlops.preprocessing.transformer import Views
from mocat_mlops.training.trainer import TrainedModel


def predict_without_omics(model: TrainedModel, rows: Views, is_clinical: list[bool]) -> Array:
    """Return the mean of the model's predictions for `rows` with other rows' omics."""
    return average_over_donors(
        lambda donors: model.estimator.predict_outputs(
            replace_omics(rows, is_clinical, donors[None])
        ),
        len(rows),
    )
