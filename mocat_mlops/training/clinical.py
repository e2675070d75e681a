"""The clinical model as it is registered: with the clinical views as its only inputs."""

from collections.abc import Container
from dataclasses import replace

from mocat_mlops.training.trainer import TrainedModel
from mocat_mlops.training.training_data import TrainingData


def restrict_to_clinical_views(
    model: TrainedModel, data: TrainingData, clinical_views: Container[str]
) -> tuple[TrainedModel, TrainingData]:
    """Return the clinical `model` and its `data` without the other views.

    Each view is preprocessed independently, so the refit has the coefficients of `model`.
    """
    configs = [config for config in data.view_configs if config.name in clinical_views]
    all_columns = range(len(data.schema.columns))
    columns = [
        column for config in configs for column in all_columns[data.schema.slices[config.name]]
    ]
    # `select_features` turns the feature filters off, so the original `configs` are restored.
    clinical_data = data.select_features(columns).replace_view_configs(configs)
    estimator = replace(model.estimator, view_sizes=configs)
    estimator.fit(clinical_data.standardise_rows(), data.y)
    return replace(model, estimator=estimator), clinical_data
