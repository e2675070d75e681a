"""MOCAT as a scikit-learn estimator."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from mocat_mlops.models.base import Estimator, Hyperparameters, OutOfFold
from mocat_mlops.models.folds import Folds
from mocat_mlops.models.heads import Head
from mocat_mlops.models.mocat.fold_fitter import (
    FoldFitter,
    average_curves,
    count_parameters,
    group_fits,
)
from mocat_mlops.models.mocat.head import MocatHead
from mocat_mlops.models.mocat.network import MocatNetwork
from mocat_mlops.models.mocat.training_loop import fit_network
from mocat_mlops.models.mocat.training_set import TrainingSet, build_training_set
from mocat_mlops.models.teacher import count_teacher_axes, fit_teacher
from mocat_mlops.preprocessing.transformer import Dataset
from mocat_mlops.settings.models import MocatSettings, MocatShape
from mocat_mlops.settings.search_space import SearchSpace

CPU_TRIAL_BATCH_SIZE = 4
INITIAL_LAMBDAS = {"lambda1": 0.1, "lambda2": 0.3, "lambda3": 0.1, "lambda4": 0.1}
INITIAL_SETTING_NAMES = ("teacher_weight", "teacher_sparsity", "weighting_power", "noise")
INITIAL_SETTING_VALUES = (
    (0.9, 0.5, 0.0, 4.0),
    (0.9, 0.9, 0.5, 3.0),
    (0.0, 0.5, 0.5, 2.5),
    (0.9, 0.15, 0.0, 3.0),
    (0.9, 0.7, 0.0, 2.0),
    (0.0, 0.5, 0.0, 1.5),
    (0.9, 0.35, 0.5, 4.0),
)


def _count_averaged_trials(trial_count: int) -> int:
    """Return how many of the best trials the final model averages."""
    return min(max(trial_count // 4, 1), 5)


@dataclass(eq=False, repr=False, kw_only=True)
class MocatClassifier(Estimator, MocatSettings):
    """MOCAT: autoencoders with auxiliary classifiers, attention and ConfNet, for any outcome.

    Parameters
    ----------
    components : int, default=80
        The number of principal axes per view, which follow the teacher's axes. With 0, the
        features are not projected.
    hidden, code : int
        The hidden width (default 32) and code width (16) of each view's autoencoder.
    fusion_hidden, fusion_hidden2 : int
        The hidden widths of the fusion autoencoder (default 32 and 0). A 0 omits the second layer.
    tokens, heads, head_width : int
        The attention's tokens (default 4), heads (2) and width per head (4). Their product is the
        width of the fused code.
    classifier_hidden, classifier_hidden2 : int
        The hidden widths of the classifier and of ConfNet (default 32 and 0).
    members : int, default=2
        The number of networks that are trained and averaged.
    auxiliary, attention, confnet : bool, default=True
        Whether to use the auxiliary classifiers, self-attention and ConfNet.
    lambda1, lambda2, lambda3, lambda4 : float
        The loss weights of the views' reconstruction (default 1.0), the auxiliary classifiers
        (0.005), the fused reconstruction (0.5) and the confidence (0.5).
    noise : float, default=2.0
        The standard deviation of the Gaussian noise that training adds to the inputs.
    unit_dropout, view_dropout : float, default=0.1
        The dropout rates of hidden units and of whole views.
    weight_decay : float, default=0.1
        AdamW's weight decay.
    weighting_power : float, default=0.5
        Each feature is weighted by its F statistic to this power.
    teacher_weight : float, default=0.9
        The weight in the loss of matching a teacher, which is the mean of a ridge model and a
        sparse model. The labels have the rest. With 0, the network learns from the labels alone.
    teacher_sparsity : float, default=0.5
        The sparse model's weight in the teacher.
    label_smoothing : float, default=0.0
        The label smoothing of the classification loss.
    learning_rate : float, default=0.015
        The peak of the one-cycle schedule.
    steps : int, default=120
        The number of optimiser steps.
    batch_size : int, default=64
        The number of rows per step.
    variants : sequence of mapping, default=()
        Each mapping overrides training settings, but not the network's shape, and adds `members`
        more networks to the average.
    view_sizes : sequence of int or ViewConfig, optional
        Each view's number of columns in `X`, or a `ViewConfig` with its name and preprocessing
        settings too. By default `X` is a single view.
    outcome : Outcome, optional
        The outcome that `y` encodes, such as `Cohort.outcome`. By default `y` holds class labels.
    calibration : mapping of str to float, optional
        The calibration to apply to predictions, such as `{"temperature": 1.5}`. `fit` does not
        estimate it.
    clinical_weight : sequence of float, default=()
        For each outcome, the weight of the clinical model in a blend with this model.
    random_state : int, RandomState or None, default=0
        The seed of any random numbers that fitting uses.
    device : str, default="cpu"
        The torch device for training. Prediction runs on the CPU.

    Attributes
    ----------
    head_ : torch.nn.Module
        The fitted model, before calibration.
    outcome_ : Outcome
        The outcome, fitted to `y`.
    classes_ : ndarray of shape (n_classes,)
        The class labels. Only for classification.
    preprocessor_ : Preprocessor
        The fitted preprocessing. Only if `fit` was given raw values.
    loss_curves_ : dict of str to list of float
        Each loss term at each step, averaged over the first `members` networks.

    References
    ----------
    Yao et al. (2024). MOCAT: multi-omics integration with auxiliary classifiers enhanced
    autoencoder. BioData Mining.

    Examples
    --------
    >>> import numpy as np
    >>> from mocat_mlops.models import MocatClassifier
    >>> y = np.arange(60) % 2
    >>> X = np.random.default_rng(0).normal(size=(60, 30)) + y[:, None]
    >>> model = MocatClassifier(steps=30, view_sizes=[20, 10]).fit(X, y)
    >>> model.predict_proba(X).shape
    (60, 2)
    """

    name = "mocat"
    title = "MOCAT"
    suffix = ""

    variants: Sequence[Hyperparameters] = ()

    def _resolve_variants(self) -> list[MocatSettings]:
        """Return the validated settings of the base model, followed by those of each variant."""
        variants = [
            MocatSettings(**{**self.to_dict(), **overrides}) for overrides in ({}, *self.variants)
        ]
        for settings in variants:
            settings.validate_settings()
            expected_shape = self.get_architecture_settings()
            changes = [
                f"{name} must be {expected_shape[name]}, got {actual}"
                for name, actual in settings.get_architecture_settings().items()
                if actual != expected_shape[name]
            ]
            if changes:
                raise ValueError(
                    f"a variant cannot change the network's shape: {'; '.join(changes)}"
                )
        return variants

    def fit_head(self, dataset: Dataset) -> Head:
        variants = self._resolve_variants()
        objective = self.objective
        teacher = fit_teacher(dataset, objective, self.clinical_mask)
        guided_sets: dict[float, TrainingSet] = {}  # by weighting power
        training_sets: dict[tuple[float, bool], TrainingSet] = {}  # by power and use of the teacher
        keys = [(settings.weighting_power, settings.teacher_weight > 0) for settings in variants]
        for settings, key in zip(variants, keys, strict=True):
            power = settings.weighting_power
            if power not in guided_sets:
                guided_sets[power] = build_training_set(
                    dataset, teacher, objective, settings, self.clinical_mask
                )
            training_sets[key] = guided_sets[power].with_teacher_weight(settings.teacher_weight)
        used_keys = list(training_sets)
        projections = [training_set.projections for training_set in training_sets.values()]
        specs = [
            training_sets[key].create_member(settings)
            for key, settings in zip(keys, variants, strict=True)
        ]
        fits = []
        projection_indices = []
        for batch_index, variant_indices in enumerate(
            group_fits(specs, objective.outcome.output_count, self.members)
        ):
            members = []
            for variant_index in variant_indices:
                projection_indices += [used_keys.index(keys[variant_index])] * self.members
                members += [specs[variant_index]] * self.members
            fits.append(fit_network(members, objective, self.seed + batch_index, self.device))
        _, first_curves = fits[0]
        self.loss_curves_ = average_curves([(first_curves, range(self.members))])
        network = MocatNetwork.from_networks([network for network, _ in fits])
        return MocatHead(projections, projection_indices, network, objective.build_link())

    def with_settings(
        self, settings: Hyperparameters, variants: Sequence[Hyperparameters] = ()
    ) -> Self:
        return replace(super().with_settings(settings), variants=variants)

    def get_initial_trials(self, space: SearchSpace, folds: Folds) -> list[dict[str, Any]]:
        """Return the paper's λs, then the settings that did well on many cohorts."""
        overrides = [
            INITIAL_LAMBDAS | dict(zip(INITIAL_SETTING_NAMES, values, strict=True))
            for values in INITIAL_SETTING_VALUES
        ]
        return space.extend_trials(space.get_default_trial(), overrides)

    def select_trials(self, ranked_settings: Sequence[Hyperparameters]) -> Sequence[int]:
        """Return the indices of the best few trials that have the best trial's network shape."""
        shapes = [
            self.with_settings(settings).get_architecture_settings() for settings in ranked_settings
        ]
        matching_indices = [index for index, shape in enumerate(shapes) if shape == shapes[0]]
        return matching_indices[: _count_averaged_trials(len(ranked_settings))]

    def estimate_parameter_count(
        self, space: SearchSpace, trial_count: int, row_count: int, widths: Sequence[int]
    ) -> int:
        largest = MocatShape(
            **{name: space.get_max_value(name) for name in MocatShape.get_setting_specs()}
        )
        teacher_axis_count = count_teacher_axes(self.resolved_outcome) if largest.components else 0
        projection_size = sum(widths) * (largest.components + teacher_axis_count)
        if 0 in space.searched.get("components", ()):
            largest.components = 0  # Unprojected features make the widest network.
        widths = [min(width, largest.components or width) + teacher_axis_count for width in widths]
        network_size = count_parameters(
            largest, widths, self.resolved_outcome.output_count, largest.members
        )
        return _count_averaged_trials(trial_count) * (network_size + projection_size)

    def get_trial_batch_size(self, max_trials: int) -> int:
        """Return `max_trials` on a GPU, where a batch takes little longer than one trial."""
        return CPU_TRIAL_BATCH_SIZE if self.device == "cpu" else max_trials

    def cross_validate(self, folds: Folds) -> OutOfFold:
        return self._create_fitter(folds, self.members).predict_out_of_fold([self])[0]

    def cross_validate_batch(self, models: Sequence[Self], folds: Folds) -> list[OutOfFold]:
        """Cross-validate with half of `members`, because the best trials are averaged later."""
        fitter = models[0]._create_fitter(folds, max(models[0].members // 2, 1))
        return fitter.predict_out_of_fold(models)

    def fit_folds(self, folds: Folds) -> list[Head]:
        """Fit each fold, dividing `members` among the variants, as a study averages its repeats."""
        variants = self._resolve_variants()
        member_count = max(self.members // len(variants), 1)
        fold_heads = self._create_fitter(folds, member_count).fit_heads(variants)
        if not self.clinical_weight:
            return fold_heads
        remaining_heads = iter(fold_heads)
        return folds.map_folds(
            lambda train, _: self.blend_with_clinical_model(next(remaining_heads), train)
        )

    def _create_fitter(self, folds: Folds, member_count: int) -> FoldFitter:
        return FoldFitter(
            folds,
            member_count,
            self.objective,
            self.clinical_mask,
            self.seed,
            self.device,
            self.name,
        )
