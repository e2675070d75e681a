"""Reconstruction of a scikit-learn pipeline from a bundle."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import onnx
import torch
from sklearn.pipeline import Pipeline, make_pipeline

from mocat_mlops.bundle.metadata import BundleInfo
from mocat_mlops.errors import MocatError
from mocat_mlops.export import module_state
from mocat_mlops.models.base import Estimator, Hyperparameters
from mocat_mlops.models.ensemble import Ensemble
from mocat_mlops.models.registry import list_all_models
from mocat_mlops.outcomes.classification.outcome import Classification
from mocat_mlops.preprocessing.modules import ViewConfig
from mocat_mlops.preprocessing.transformer import Preprocessor
from mocat_mlops.settings.preprocessing import PreprocessingSettings

# A model of release 0.2.0 or earlier does not record these settings, and was fitted with these.
UNRECORDED_SETTINGS = {"teacher_weight": 0.0, "distance_axes": 0, "robust_weights": False}


def load_pipeline(path: Path, info: BundleInfo) -> Pipeline:
    """Return the bundle's preprocessor and estimator, which take the same rows as its ONNX graph.

    They are fitted, unless the bundle is of format 1, which has only their settings.
    """
    view_configs = []
    for view, features in info.views.items():
        stored_settings = info.preprocessing[view]
        # An earlier release may not have recorded every setting.
        arguments = {
            name: stored_settings[name]
            for name in PreprocessingSettings.get_setting_specs()
            if name in stored_settings
        }
        settings = PreprocessingSettings(**arguments)
        categorical_indices = list(map(features.index, info.schema.get_coding(view).levels))
        view_configs.append(ViewConfig(len(features), settings, categorical_indices, view))

    def build_estimator(
        kind: str, settings: Hyperparameters, variants: Sequence[Hyperparameters]
    ) -> Estimator:
        class_by_kind = {cls.name: cls for cls in list_all_models()}
        if kind not in class_by_kind:
            raise MocatError(f"{path} has a model of the kind '{kind}'. Upgrade mocat_mlops.")
        default_estimator = class_by_kind[kind](view_sizes=view_configs, outcome=info.outcome)
        return default_estimator.with_settings({**UNRECORDED_SETTINGS, **settings}, variants)

    estimator = build_estimator(info.kind, info.settings, info.variants)
    if isinstance(estimator, Ensemble):
        members = [
            build_estimator(kind, member["settings"], member["variants"])
            for kind, member in info.members.items()
        ]
        suffixes = [component.suffix for component in info.outcome.components]
        weights = [
            [info.settings[f"weight.{kind}{suffix}"] for suffix in suffixes]
            for kind in info.members
        ]
        estimator = replace(estimator, estimators=members, weights=weights)
    estimator.outcome_ = info.outcome
    if isinstance(info.outcome, Classification):  # A refit then infers the classes from its labels.
        estimator.outcome = None
    preprocessor = Preprocessor(view_configs, estimator.outcome)
    for training_info in onnx.load(path, load_external_data=False).training_info:
        content = training_info.initialization.initializer[0].raw_data
        try:
            module = module_state.deserialize_module(content)
        except KeyError as error:
            raise MocatError(f"{path} has a part, {error}, that this release lacks.") from error
        # A bundle's input has only the selected columns of the training cohort.
        module.preprocessing.inputs = torch.arange(len(info.schema.columns))
        preprocessor.module_ = module.preprocessing
        estimator.head_ = module.head.heads[0]
        preprocessor.n_features_in_ = len(info.schema.columns)
    return make_pipeline(preprocessor, estimator)
