"""The tree ensemble: extremely randomised trees, or a random forest, on all the views."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn import config_context
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from torch import Tensor

from mocat_mlops.models.base import Hyperparameters
from mocat_mlops.models.forest_head import ForestHead, Tree
from mocat_mlops.models.path_estimator import PathEstimator
from mocat_mlops.preprocessing.selection import compute_feature_scores
from mocat_mlops.preprocessing.transformer import Dataset, Views


@dataclass(eq=False, repr=False, kw_only=True)
class Forest(PathEstimator):
    """Extremely randomised trees (Geurts et al. 2006) or a random forest, for any outcome.

    Trees split on the Gini impurity for classes, and otherwise on the squared error of the null
    model's residuals. The training rows in a sample's leaves then vote, as neighbours do.

    Parameters
    ----------
    random_splits : bool, default=True
        If True, each candidate feature has one random threshold. If False, it has its best
        threshold, and each tree is fitted to a bootstrap sample.
    tree_count : int, default=100
        The number of trees.
    max_columns : int or None, default=1000
        The trees use at most this many features: those with the highest F statistics.
    max_features_factor : float, default=2.5
        A split's number of candidate features, as a multiple of the square root of those used.
    min_samples_leaf : int, default=2
        The minimum number of training rows in a leaf.
    max_depth : int or None, default=10
        The maximum depth of a tree. The time of a prediction is proportional to it.
    max_samples : int or None, default=1500
        The maximum number of rows that are drawn for a tree. It bounds a tree's size and fit time.
    ramp_width : float, default=0.1
        Within this many standard deviations of its threshold, a split has only part of its
        effect. It must be above 0. Predictions are therefore continuous in every feature.
    by_outcome : sequence of mapping, default=()
        For a joint outcome, the settings to override in the model of each of its outcomes.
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

    Examples
    --------
    >>> import numpy as np
    >>> from mocat_mlops.models import Forest
    >>> y = np.arange(60) % 2
    >>> X = np.random.default_rng(0).normal(size=(60, 30)) + y[:, None]
    >>> Forest(tree_count=20, view_sizes=[20, 10]).fit(X, y).predict(X[:4])
    array([0, 1, 0, 1])
    """

    name = "trees"
    title = "Tree ensemble"
    # A small leaf has its patients' outcomes, and the thresholds above it bound their values.
    holds_patients = True

    random_splits: bool = True
    tree_count: int = 100
    max_columns: int | None = 1000
    max_features_factor: float = 2.5
    min_samples_leaf: int = 2
    max_depth: int | None = 10
    max_samples: int | None = 1500
    ramp_width: float = 0.1

    def fit_head(self, dataset: Dataset) -> ForestHead:
        for name in (
            "tree_count",
            "max_columns",
            "max_features_factor",
            "max_samples",
            "ramp_width",
        ):
            value = getattr(self, name)
            if value is not None and not value > 0:
                raise ValueError(f"{name} must be above 0, not {value}")
        votes = self.objective.encode_neighbour_targets(dataset.y)
        decoder = self.objective.build_vote_decoder(votes, size_correction=0, power=1)
        trees = list(self._fit_trees(dataset, votes.double().numpy()))
        return ForestHead(trees, self.ramp_width, decoder)

    def predict_path(
        self, train: Dataset, valid: Views
    ) -> Iterator[tuple[Hyperparameters, Tensor]]:
        yield {}, self.fit_head(train)(valid.views, valid.present)[0]

    def _select_columns(self, dataset: Dataset) -> Tensor:
        """Return the ascending indices of the columns that the trees may use."""
        f_statistics = [
            compute_feature_scores(view, dataset.y, self.objective)[0] for view in dataset.views
        ]
        ranking = torch.cat(f_statistics).argsort(descending=True, stable=True)
        return ranking[: self.max_columns].sort().values

    def _fit_trees(self, dataset: Dataset, votes: NDArray[np.float64]) -> Iterator[Tree]:
        """Yield each tree. scikit-learn's forests take longer to set one up than to fit it."""
        columns = self._select_columns(dataset)
        # A split reads one column at a time, so the columns are contiguous.
        widths = [view.shape[1] for view in dataset.views]
        masks = (
            torch.zeros(sum(widths), dtype=torch.bool).index_fill(0, columns, True).split(widths)
        )
        blocks = [
            view.numpy().compress(mask, 1) for view, mask in zip(dataset.views, masks, strict=True)
        ]
        rows = np.asfortranarray(np.hstack(blocks))
        row_count, column_count = rows.shape
        targets = dataset.y.numpy()
        tree_class = DecisionTreeClassifier
        if dataset.y.is_floating_point():
            targets = self.objective.compute_null_residuals(targets)
            tree_class = DecisionTreeRegressor
        random_state = np.random.RandomState(self.seed)
        max_features = round(self.max_features_factor * column_count**0.5)
        model = tree_class(
            splitter="random" if self.random_splits else "best",
            max_features=min(max(max_features, 1), column_count),
            min_samples_leaf=self.min_samples_leaf,
            max_depth=self.max_depth,
            random_state=random_state,
        )
        sample_size = min(self.max_samples or row_count, row_count)
        for index in range(self.tree_count):
            row_indices = random_state.choice(row_count, sample_size, not self.random_splits)
            row_weights = np.bincount(row_indices, minlength=row_count).astype(float)
            with config_context(skip_parameter_validation=index > 0, assume_finite=True):
                tree = model.fit(rows, targets, row_weights, check_input=False).tree_
            vote_sums = tree.decision_path(rows).T @ (votes * row_weights[:, None])
            yield Tree(
                np.where(tree.feature < 0, tree.feature, columns.numpy()[tree.feature.clip(0)]),
                tree.threshold,
                np.stack([tree.children_left, tree.children_right], 1),
                vote_sums / tree.weighted_n_node_samples[:, None],
            )
