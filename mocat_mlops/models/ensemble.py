"""The ensemble: a weighted mean of several models' predictions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from mocat_mlops.models.base import Estimator, Hyperparameters
from mocat_mlops.models.folds import Folds
from mocat_mlops.models.heads import Head, WeightedMeanHead
from mocat_mlops.outcomes.base import Array, Outcome
from mocat_mlops.preprocessing.transformer import Dataset


@dataclass(eq=False, repr=False, kw_only=True)
class Ensemble(Estimator):
    """A weighted mean of several estimators' predictions, each after its own calibration.

    Parameters
    ----------
    estimators : sequence of Estimator
        The members, of which there must be at least one. Copies are fitted, with the ensemble's
        `view_sizes`, `outcome`, `random_state` and `device`.
    weights : array-like of shape (n_estimators,) or (n_estimators, n_outcomes), optional
        Non-negative weights, which are normalised to sum to 1. They are equal by default.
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
        The torch device on which the members' networks are trained.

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

    Examples
    --------
    >>> import numpy as np
    >>> from mocat_mlops.models import Ensemble, MmnClassifier, Ridge
    >>> y = np.arange(60) % 2
    >>> X = np.random.default_rng(0).normal(size=(60, 30)) + y[:, None]
    >>> members = [Ridge(), MmnClassifier()]
    >>> model = Ensemble(estimators=members, weights=[2, 1], view_sizes=[20, 10]).fit(X, y)
    >>> model.predict_proba(X).shape
    (60, 2)
    """

    name = "ensemble"
    title = "Ensemble"
    suffix = "-ensemble"
    holds_patients = True
    protects_clinical = True

    estimators: Sequence[Estimator] = ()
    weights: ArrayLike | None = None

    def _build_members(self) -> list[Estimator]:
        """Validate the parameters, and return copies of `estimators` bound to this outcome."""
        if not self.estimators:
            raise ValueError("estimators must contain at least one estimator")
        if len(self._weight_matrix) != len(self.estimators):
            raise ValueError(
                f"weights must have one entry per estimator: expected {len(self.estimators)},"
                f" got {len(self._weight_matrix)}"
            )
        if self._weight_matrix.min() < 0 or not self._weight_matrix.sum(0).all():
            raise ValueError(f"weights must be 0 or more, and not all 0: got {self.weights}")
        for member in self.estimators:
            member.validate_settings()
        return [
            replace(
                member,
                outcome=self.resolved_outcome,
                view_sizes=self.view_sizes,
                device=self.device,
                random_state=self.seed,
            )
            for member in self.estimators
        ]

    @property
    def _weight_matrix(self) -> Array:
        """The unnormalised weights [members, components]."""
        weights = np.ones(len(self.estimators)) if self.weights is None else np.array(self.weights)
        if weights.ndim == 1:
            weights = weights[:, None]
        return np.ones(len(self.resolved_outcome.components)) * weights

    def combine_heads(self, heads: Sequence[Head]) -> Head:
        """Return the ensemble's head, given each member's uncalibrated head."""
        calibrated_heads = map(Estimator.calibrate_head, self._build_members(), heads, strict=True)
        return WeightedMeanHead(
            list(calibrated_heads),
            self.resolved_outcome.expand_component_weights(self._weight_matrix),
        )

    def fit_head(self, dataset: Dataset) -> Head:
        return self.combine_heads([member.fit_model(dataset) for member in self._build_members()])

    def fit_folds(self, folds: Folds) -> list[Head]:
        heads_by_member = [member.fit_folds(folds) for member in self._build_members()]
        return [self.combine_heads(heads) for heads in zip(*heads_by_member, strict=True)]

    def describe_fit(self) -> Hyperparameters:
        member_names = [member.name for member in self.estimators]
        return build_weight_settings(member_names, self._weight_matrix, self.resolved_outcome)


def build_weight_settings(
    member_names: Sequence[str], weights: Array, outcome: Outcome
) -> dict[str, float]:
    """Return `weights` [members, components] as settings named `weight.<member><suffix>`."""
    return {
        f"weight.{member_name}{component.suffix}": weight
        for member_name, member_weights in zip(member_names, weights.tolist(), strict=True)
        for component, weight in zip(outcome.components, member_weights, strict=True)
    }
