"""Shortcuts for tests that fit models without a store."""

import numpy as np
import torch

from mocat_mlops.jobs.common.overrides import build_search_spaces
from mocat_mlops.outcomes.classification.outcome import Classification
from mocat_mlops.outcomes.regression.outcome import Regression
from mocat_mlops.outcomes.survival.outcome import Survival
from mocat_mlops.preprocessing.modules import PreprocessingModule, ViewConfig
from mocat_mlops.preprocessing.transformer import Dataset
from mocat_mlops.training.trainer import Trainer
from mocat_mlops.training.training_data import TrainingData

SMALL_MODEL_SETTINGS = ("steps=40", "members=1", "components=24")


def make_classification(count=2, positive=None):
    return Classification(list("abcdefg"[:count]), positive)


def generate_dataset(kind, row_count=120, widths=(50, 150)):
    """Return a `Dataset` whose first three columns predict its outcome, and that outcome."""
    generator = np.random.default_rng(0)
    rows = generator.normal(size=(row_count, sum(widths)))
    noisy_columns = rows[:, :3] + generator.normal(0, 0.5, (row_count, 3))
    signal = noisy_columns.sum(1)
    outcome, y = {
        "binary": (make_classification(), (signal > 1).astype(int)),
        "multiclass": (make_classification(3), noisy_columns.argmax(1)),
        "regression": (Regression("number"), signal),
        "survival": (Survival("time", "event"), np.c_[np.exp(-signal), rows[:, -1] < 0.5]),
    }[kind]
    views = list(torch.tensor(rows).float().split(widths, 1))
    present = torch.ones(row_count, len(widths))
    return Dataset(views, present, torch.tensor(y)), outcome.fit_targets(y)


def fit_preprocessing(rows, y=None, plans=None):
    rows = torch.as_tensor(rows, dtype=torch.float32)
    y = torch.arange(len(rows)) % 2 if y is None else torch.as_tensor(y)
    return PreprocessingModule(
        rows, y, plans or [ViewConfig(rows.shape[1])], make_classification().objective
    )


def make_trainer(cohort, is_test=None, trials=2, seed=0, settings=SMALL_MODEL_SETTINGS):
    is_test = np.zeros(len(cohort.samples), bool) if is_test is None else is_test
    spaces = build_search_spaces(cohort, pairs=settings)
    return Trainer(TrainingData(cohort, is_test, seed), spaces, trials, seed)


def bind_estimator(estimator_class, data, **settings):
    return estimator_class(view_sizes=data.view_configs, outcome=data.outcome, **settings)
