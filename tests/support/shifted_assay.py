"""A synthetic assay with three classes, one of them rare, and its fitted shift reference."""

import numpy as np
import torch

from mocat_mlops.export.drift_reference import fit_reference, standardise_view
from support.model_fitting import fit_preprocessing


class SyntheticAssay:
    """A generator of patients, with the preprocessing and reference fitted on a training sample.

    With `has_classes=False` the reference gets strata that are unrelated to the classes. With
    `has_outlier=True` the first training row gets large noise.
    """

    feature_count = 200

    def __init__(self, patient_count=200, has_classes=True, has_outlier=False):
        rng = np.random.default_rng(2024)
        self.class_means = rng.normal(0, 0.8, (3, self.feature_count))
        self.factor_loadings = rng.normal(0, 0.3, (3, self.feature_count))
        self.training_rows, y = self.draw_patients(patient_count, (0.6, 0.3, 0.1), seed=100)
        if has_outlier:
            self.training_rows[0] += rng.normal(0, 6, self.feature_count)
        self.feature_stds = self.training_rows.std(0)
        (self.view,) = fit_preprocessing(torch.tensor(self.training_rows)).views
        strata = (y if has_classes else np.arange(patient_count) % 3).astype(str)
        standardised_rows = self.standardise_rows(self.training_rows)
        self.reference = fit_reference(self.view, 0, standardised_rows, strata, has_classes)

    def draw_patients(self, patient_count, class_fractions, seed=0):
        """Return rows of shape (patient_count, feature_count), and their class indices."""
        rng = np.random.default_rng([1, seed])
        y = rng.choice(3, patient_count, p=class_fractions)
        correlated_noise = rng.normal(size=(patient_count, 3)) @ self.factor_loadings
        noise = correlated_noise + rng.normal(size=(patient_count, self.feature_count))
        return (self.class_means[y] + noise - 2).astype(np.float32), y

    def standardise_rows(self, rows, view=None):
        """Standardise `rows` with `view`, which defaults to the training preprocessing."""
        groups = np.arange(len(rows)).astype(str)
        return standardise_view(view or self.view, rows.astype(np.float32), groups)[0]
