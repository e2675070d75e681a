"""A labelled cohort in memory."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.data.core.assay_detection import apply_assay_transform
from mocat_mlops.data.core.ledger import Exclusion
from mocat_mlops.data.core.pooled_cohorts import PooledCohort
from mocat_mlops.data.core.related_samples import (
    RelatedSamples,
    format_identity_findings,
)
from mocat_mlops.data.core.sample_losses import SampleLosses, attach_strata, compute_strata
from mocat_mlops.data.core.sample_matrix import SampleMatrix
from mocat_mlops.data.core.schema import DEFAULT_CODING, Coding, Schema
from mocat_mlops.outcomes.base import Outcome, Targets
from mocat_mlops.outcomes.classification.outcome import Classification
from mocat_mlops.settings.preprocessing import PreprocessingSettings, list_clinical_views

DEFAULT_OUTCOME = Classification([])
EXCLUDED_CLASS_REASON = "as not of the classes to keep"


class View(NamedTuple):
    """One view as read from its file: feature names, values by sample, and their coding."""

    features: Sequence[str]
    rows: SampleMatrix
    coding: Coding = DEFAULT_CODING
    origin: str = ""  # describes the file and the layout that it was read with


@dataclass(frozen=True)
class Cohort:
    """A set of labelled samples, with the features of all views in one matrix.

    Samples and views are sorted by name, so the order of the rows in a file has no effect.

    Attributes
    ----------
    values : ndarray of float32, shape (n_samples, n_features)
        The features, with the views concatenated in the order of `schema.views`. A missing value
        is NaN. This is the `X` of the estimators.
    labels : ndarray of str, shape (n_samples,)
        Each sample's outcome as text. For classification, it is the class name.
    y : ndarray of shape (n_samples,) or (n_samples, n_targets)
        `labels` encoded as numbers: a class index, a number, or the time and event columns of
        survival. With delayed entry, survival has the entry as a third column; with sites, the
        entry (0 for no delay) and then the stratum. Pass it to the `fit` of an estimator that was
        given `outcome`.
    outcome : Outcome
        What is predicted: classes, a number, survival, or several of them jointly.
    schema : Schema
        The views and their feature names. `schema.sizes` is the list of feature counts by view,
        which the estimators take as `view_sizes`.
    name : str
        The cohort's name.
    samples : list of str, length n_samples
        The sample id of each row.
    groups : ndarray of str, shape (n_samples,)
        Each sample's group, usually its patient. A split must not divide a group.

    Examples
    --------
    >>> from mocat_mlops.data import catalogue
    >>> from mocat_mlops.models.linear import Ridge
    >>> cohort = catalogue.load("demo")
    >>> cohort.values.shape, cohort.labels.shape
    ((200, 240), (200,))
    >>> model = Ridge(view_sizes=cohort.schema.sizes, outcome=cohort.outcome)
    >>> model.fit(cohort.values, cohort.y).predict(cohort.values).shape
    (200,)
    """

    name: str
    schema: Schema
    samples: list[str]
    values: NDArray[np.float32]
    labels: NDArray[np.str_]
    groups: NDArray[np.str_]  # the sample's id, if no group is declared for it
    outcome: Outcome
    predefined_split: Mapping[str, str] | None = None  # sample to "train" or "test"
    notes: tuple[str, ...] = ()  # messages for the user about how the files were read
    synthetic: bool = False
    origins: Mapping[str, str] = field(default_factory=dict)  # by view
    preprocessing: Mapping[str, PreprocessingSettings] = field(default_factory=dict)  # by view
    # By role, such as "site" or "sex": each sample's level, or "" if it is unknown.
    subgroups: Mapping[str, NDArray[np.str_]] = field(default_factory=dict)
    # By column name: the labels table's other columns that give a sample's site or batch.
    batches: Mapping[str, NDArray[np.str_]] = field(default_factory=dict)
    shared_with: str = ""  # the name of the cohort to whose features this one is restricted
    accept: tuple[str, ...] = ()  # the findings that the manifest or the caller accepts
    exclusions: tuple[Exclusion, ...] = ()
    losses: SampleLosses | None = None  # the labelled samples, with those that lack values
    related: tuple[RelatedSamples, ...] = ()
    pooled_cohorts: tuple[PooledCohort, ...] = ()  # those of the manifest's `cohorts`

    @property
    def title(self) -> str:
        return f"{self.name} (synthetic)" if self.synthetic else self.name

    @property
    def identity_findings(self) -> list[str]:
        """The probable sample swaps and copied rows, without sample ids."""
        return format_identity_findings(self.related)

    @cached_property
    def y(self) -> Targets:
        """The labels encoded as numbers, with one row per sample."""
        return self.outcome.attach_sites(self.outcome.encode_labels(self.labels), self.sites)

    @property
    def strata(self) -> NDArray[np.str_]:
        """Each sample's stratum for stratified splits, of shape (n_samples,)."""
        return self.outcome.assign_strata(self.y)

    @property
    def sites(self) -> NDArray[np.str_]:
        """Each sample's site, or "" if it is unknown, of shape (n_samples,)."""
        return self.subgroups.get("site", np.full(len(self.samples), ""))

    def get_settings(self, view: str) -> PreprocessingSettings:
        """Return the preprocessing settings of `view`, with its assay's transform if detected."""
        return apply_assay_transform(
            self.preprocessing.get(view) or PreprocessingSettings(),
            self.schema.views[view],
            self.schema.get_coding(view).layout,
            self.values[:, self.schema.slices[view]],
        )

    @property
    def clinical_views(self) -> list[str]:
        """The names of the clinical views, to which the omics views must add information."""
        return list_clinical_views({view: self.get_settings(view) for view in self.schema.views})

    def compute_view_mask(self) -> NDArray[np.bool_]:
        """Return whether each sample has any value in each view, shape (n_samples, n_views)."""
        column_slices = self.schema.slices.values()
        masks = [~np.isnan(self.values[:, column_slice]).all(1) for column_slice in column_slices]
        return np.stack(masks, axis=1)

    def select_views(self, views: Sequence[str]) -> Cohort:
        """Return the cohort with only `views`. A sample that has none of them is retained."""
        if list(views) == list(self.schema.views):
            return self
        values = np.hstack([self.values[:, self.schema.slices[view]] for view in views])
        return replace(self, schema=self.schema.select_views(*views), values=values)

    def select_features(self, column_indices: NDArray[np.intp]) -> Cohort:
        """Return the cohort with only the features at the ascending `column_indices`.

        Views and samples that have none of those features are removed.
        """
        schema = self.schema.select_features(column_indices)
        values = self.values.take(column_indices, 1)
        keep_mask = np.asarray(~np.isnan(values).all(1))
        lost_ids = tuple(compress(self.samples, ~keep_mask))
        labels = dict(zip(self.samples, self.labels.tolist(), strict=True))
        losses = self.losses or SampleLosses(self.outcome, labels, ())
        exclusion = Exclusion("sample", "with none of the features", lost_ids)
        exclusions = attach_strata([exclusion], compute_strata(self.outcome, losses.labels))
        return replace(
            self,
            schema=schema.select_views(*(view for view, names in schema.views.items() if names)),
            samples=list(compress(self.samples, keep_mask)),
            values=values[keep_mask],
            labels=self.labels[keep_mask],
            groups=self.groups[keep_mask],
            notes=(*self.notes, *(attached.format_with_examples() for attached in exclusions)),
            exclusions=(*self.exclusions, *exclusions),
            losses=replace(losses, lost=(*losses.lost, *lost_ids)),
            subgroups={name: levels[keep_mask] for name, levels in self.subgroups.items()},
            batches={name: levels[keep_mask] for name, levels in self.batches.items()},
        )

    def compute_digest(self) -> str:
        """Return the SHA-256 of the ids, features, values, labels, groups and any sites."""
        names = [self.samples, self.schema.columns, self.labels.tolist(), self.groups.tolist()]
        if any(self.sites):
            names.append(self.sites.tolist())
        digest = hashlib.sha256(json.dumps(names).encode())
        digest.update(np.ascontiguousarray(self.values).data)
        return digest.hexdigest()
