"""The fused-network classifier: majority of neighbours under mean fusion (Deng et al. 2017)."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, cast

import torch
from torch import Tensor

from mocat_mlops.models.base import Estimator, Hyperparameters, OutOfFold
from mocat_mlops.models.folds import Folds
from mocat_mlops.models.heads import Head
from mocat_mlops.models.mmn.network import (
    DistanceStatistics,
    MmnHead,
    NeighbourVote,
    StoredPatients,
    compute_distance_statistics,
)
from mocat_mlops.models.mmn.shortlist import Shortlist
from mocat_mlops.models.teacher import Teacher, count_teacher_axes, fit_fold_teachers, fit_teacher
from mocat_mlops.preprocessing.neighbours import compute_anonymous_order
from mocat_mlops.preprocessing.transformer import Dataset
from mocat_mlops.settings.base import Range
from mocat_mlops.settings.models import PAPER_SIGMA2, MmnSettings
from mocat_mlops.settings.search_space import SearchSpace

# These follow the paper's settings as the first trials. They did well on many cohorts.
INITIAL_SETTINGS = ({"k": 30, "sigma2": 0.3}, {"k": 80, "sigma2": 0.3}, {"k": 80, "sigma2": 1.0})


class _FoldDistances(NamedTuple):
    """What the trials share of one fold."""

    statistics: DistanceStatistics
    votes: Tensor
    shortlist: Shortlist  # of the validation rows


@dataclass(eq=False, repr=False, kw_only=True)
class MmnClassifier(Estimator, MmnSettings):
    """The fused network: a vote of nearest neighbours over all views, for any outcome.

    A new sample is linked only to the stored training patients, so its prediction does not depend
    on the other samples. The model stores those patients' coordinates, so its size and the cost of
    scoring a row are proportional to their number.

    Parameters
    ----------
    k : int, default=20
        The number of neighbours in each view.
    sigma2 : float, default=0.5
        The kernel's σ², as a multiple of each view's median squared distance.
    uniform_sigma2 : float, default=0.0
        If not 0, one absolute σ² for all views, which overrides `sigma2`.
    symmetry : {"either", "mutual"}, default="either"
        Whether two patients are linked if either is the other's neighbour, or only if both are.
    size_correction : float, default=0.0
        Votes are divided by the class size to this power.
    vote_power : float, default=1.0
        Vote fractions are raised to this power.
    distance_axes : int, default=10
        Distances are measured on this many principal axes of each view, and on the directions of
        a ridge and a sparse model. With 0 they are measured on the features, as in the paper.
    p_value : float, default=1.0
        Features are kept if their p-value against the outcome is at most this.
    view_weight : float, default=1.0
        The weight of every view, if `view_weights` is None.
    view_weights : sequence of float, optional
        One positive weight per view.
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
        Ignored: this model is fitted on the CPU.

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
    sigma2_ : list of float
        Each view's absolute σ².

    References
    ----------
    Deng et al. (2017), where the method is named MMN: the majority of the neighbourhood, under mean
    fusion.

    Examples
    --------
    >>> import numpy as np
    >>> from mocat_mlops.models import MmnClassifier
    >>> y = np.arange(60) % 2
    >>> X = np.random.default_rng(0).normal(size=(60, 30)) + y[:, None]
    >>> model = MmnClassifier(k=10, view_sizes=[20, 10]).fit(X, y)
    >>> model.predict(X[:4])
    array([0, 1, 0, 1])
    """

    name = "mmn"
    title = "Fused network"
    suffix = "-mmn"
    holds_patients = True

    view_weights: Sequence[float] | None = None

    def _build_vote(self, statistics: DistanceStatistics, votes: Tensor) -> NeighbourVote:
        view_count = len(statistics.median)
        weights = self.view_weights
        if weights is None:
            weights = [self.view_weight] * view_count
        if len(weights) != view_count or min(weights) <= 0:
            raise ValueError(f"view_weights must be {view_count} positive numbers: got {weights}")
        return NeighbourVote(statistics, votes, self.objective, self, list(weights))

    def fit_head(self, dataset: Dataset) -> Head:
        teacher = None
        if self.distance_axes:
            teacher = fit_teacher(dataset, self.objective, self.clinical_mask)
        order = compute_anonymous_order(*dataset.views)
        views = [view[order] for view in dataset.views]
        dataset = Dataset(views, dataset.present[order], dataset.y[order])
        stored = StoredPatients(dataset, self.objective, self.p_value, teacher, self.distance_axes)
        statistics = compute_distance_statistics(stored, dataset.views, dataset.present, self.k)
        vote = self._build_vote(statistics, self.objective.encode_neighbour_targets(dataset.y))
        self.sigma2_ = vote.sigma2.flatten().tolist()
        return MmnHead(stored, vote)

    def with_settings(
        self, settings: Hyperparameters, variants: Sequence[Hyperparameters] = ()
    ) -> Self:
        weights = [settings.get(f"view_weight.{view}", 1.0) for view in self.view_names]
        return replace(super().with_settings(settings), view_weights=weights)

    def _build_view_settings(self, name: str, values: Sequence[Any]) -> dict[str, Any]:
        """Return one of `values` per view, under the keys `<name>.<view>`."""
        pairs = zip(self.view_names, values, strict=True)
        return {f"{name}.{view}": value for view, value in pairs}

    @property
    def _stored_patients(self) -> StoredPatients:
        return cast(StoredPatients, self.head_.find_module(StoredPatients))

    def describe_fit(self) -> Hyperparameters:
        feature_counts = [int(mask.sum()) for mask in self._stored_patients.feature_masks]
        count_settings = self._build_view_settings("features_kept", feature_counts)
        return self._build_view_settings("view_sigma2", self.sigma2_) | count_settings

    def iter_fit_warnings(self) -> Iterator[str]:
        stored = self._stored_patients
        for index, (view, mask) in enumerate(
            zip(self.view_names, stored.feature_masks, strict=True)
        ):
            if not mask.any() and not (self.clinical_mask and self.clinical_mask[index]):
                yield f"No feature of view '{view}' passed p_value, so {self.title} ignores it."
        if not stored.any_passed:
            yield f"No feature passed p_value, so {self.title} uses each view's best."

    def estimate_parameter_count(
        self, space: SearchSpace, trial_count: int, row_count: int, widths: Sequence[int]
    ) -> int:
        if not space.get_max_value("distance_axes") or 0 in space.searched.get("distance_axes", ()):
            return row_count * sum(widths)
        teacher_axis_count = count_teacher_axes(self.resolved_outcome)
        axis_count = space.get_max_value("distance_axes") + teacher_axis_count
        return int(axis_count * (row_count * len(widths) + sum(widths)))

    def get_initial_trials(self, space: SearchSpace, folds: Folds) -> list[dict[str, Any]]:
        """Return the paper's σ² unless the user has set σ², then `INITIAL_SETTINGS`."""
        trial = space.get_default_trial()
        search_range = cast(Range, space.specs["sigma2"].search)
        if not {"sigma2", "uniform_sigma2"} & space.overridden_names:
            # The paper's σ² is absolute, so Optuna records the nearest relative value.
            estimator = self.with_settings(trial)
            medians = [fold.statistics.median for fold in estimator._compute_distances(folds)]
            geometric_mean = float(torch.stack(medians).log().mean().exp())
            relative_sigma2 = PAPER_SIGMA2 / geometric_mean
            trial["sigma2"] = min(max(relative_sigma2, search_range.low), search_range.high)
            trial["uniform_sigma2"] = PAPER_SIGMA2
        return space.extend_trials(trial, INITIAL_SETTINGS)

    def cross_validate(self, folds: Folds) -> OutOfFold:
        distances = self._compute_distances(folds)
        votes = [self._build_vote(fold.statistics, fold.votes) for fold in distances]
        predictions = [
            fold.shortlist.predict_outputs(vote)
            for fold, vote in zip(distances, votes, strict=True)
        ]
        sigma2 = torch.stack([vote.sigma2.flatten() for vote in votes]).mean(0).tolist()
        settings = self._build_view_settings("view_sigma2", sigma2)
        return OutOfFold(folds.merge_results(predictions), settings=settings)

    def _compute_distances(self, folds: Folds) -> list[_FoldDistances]:
        """Return each fold's distances, from the cache if possible.

        One cache entry serves every `k` in the default search range, and each doubling of that
        range has another.
        """
        default_max_k = int(cast(Range, self.get_setting_specs()["k"].search).high)
        doubling_count = max(math.ceil(math.log2(self.k / default_max_k)), 0)
        widest = replace(self, k=default_max_k * 2**doubling_count)

        def measure_fold(
            train: Dataset, valid: Dataset, teacher: Teacher | None = None
        ) -> _FoldDistances:
            stored = StoredPatients(
                train, self.objective, self.p_value, teacher, self.distance_axes
            )
            statistics = compute_distance_statistics(stored, train.views, train.present, widest.k)
            vote = widest._build_vote(statistics, self.objective.encode_neighbour_targets(train.y))
            shortlist = Shortlist(stored, valid.views, valid.present, vote)
            return _FoldDistances(statistics, vote.votes, shortlist)

        key = (self.name, self.p_value, self.distance_axes, widest.k)
        if not self.distance_axes:
            return folds.map_folds_cached(key, measure_fold)
        teachers = fit_fold_teachers(folds, self.objective, self.clinical_mask)
        return folds.map_folds_cached(key, measure_fold, teachers)
