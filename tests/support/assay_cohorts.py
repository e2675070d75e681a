"""Simulated cohorts for each assay type, with a planted signal."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import mocat_mlops

KINDS = (
    *("counts", "tpm", "betas", "intensities", "blanks", "small", "proportions", "logged"),
    *("mutations", "copy_number", "genotypes"),
)


class Assay(NamedTuple):
    raw: np.ndarray
    ideal: np.ndarray  # `raw` after the transform that is correct for the assay
    labels: np.ndarray


def generate_assay(kind, patients, seed, features=None):
    """Simulate an assay of one of `KINDS`, with matrices of shape (patients, features)."""
    rng = np.random.default_rng([seed, KINDS.index(kind)])
    features = features or int(rng.choice([120, 300, 600]))
    labels = (rng.permutation(patients) < patients * rng.uniform(0.35, 0.5)).astype(int)
    shape = (patients, features)
    factors = rng.normal(size=(patients, 3)) @ rng.normal(0, 0.25, (3, features))
    latent = rng.normal(size=shape) + factors
    markers = rng.choice(features, features // 15, replace=False)
    effects = rng.choice([-1, 1], len(markers)) * rng.uniform(2.5, 4) / len(markers) ** 0.5
    latent[:, markers] += (labels[:, None] - 0.5) * effects
    level = rng.normal(size=features)
    spread = rng.uniform(0.4, 1.0)
    logs = level * rng.uniform(1, 2) + spread * latent
    return Assay(*_SIMULATOR_BY_KIND[kind](rng, logs, latent, level), labels)


def _simulate_reads(rng, logs, mean):
    return rng.poisson(np.exp(logs + mean + rng.normal(0, 0.4, (len(logs), 1))))


def _simulate_counts(rng, logs, *_):
    counts = _simulate_reads(rng, logs, rng.uniform(2.5, 6))
    return counts, np.log1p(counts / counts.sum(1, keepdims=True) * counts.sum(1).mean())


def _simulate_tpm(rng, logs, *_):
    rates = _simulate_reads(rng, logs, 4) / rng.lognormal(0, 0.6, logs.shape[1])
    tpm = (rates / rates.sum(1, keepdims=True) * rng.choice([1e4, 1e6])).round(2)
    return tpm, np.log1p(tpm)


def _simulate_betas(rng, logs, latent, level):
    betas = special.expit(2.2 * np.tanh(2 * level) + 0.7 * latent).round(3).clip(0.001, 0.999)
    return betas, special.logit(betas)


def _simulate_blanks(rng, logs, *_):
    """Return intensities and their logs, with NaN below a detection limit, at random, or both."""
    censored, dropped = rng.choice([(0.2, 0), (0, 0.15), (0.15, 0.05)])
    missing_mask = (logs < np.quantile(logs, censored)) | (rng.random(logs.shape) < dropped)
    values = np.where(missing_mask, np.nan, np.exp(logs + rng.choice([-3, 9, 17])))
    return values, np.log(values)


def _simulate_intensities(*arguments):
    values, ideal = _simulate_blanks(*arguments)
    return np.nan_to_num(values), ideal


def _simulate_proportions(rng, logs, *_):
    counts = _simulate_reads(rng, 1.5 * logs, 1.5)
    fractions = counts / counts.sum(1, keepdims=True)
    logged = np.log(counts + 0.5)
    return fractions * rng.choice([1, 100]), logged - logged.mean(1, keepdims=True)


def _make_identity_pair(values):
    return values.astype(float), values.astype(float)


def _simulate_genotypes(rng, logs, latent, level):
    return _make_identity_pair(rng.binomial(2, special.expit(level - 1 + 1.5 * latent)))


_SIMULATOR_BY_KIND = {
    "counts": _simulate_counts,
    "tpm": _simulate_tpm,
    "betas": _simulate_betas,
    "intensities": _simulate_intensities,
    "blanks": _simulate_blanks,
    "small": lambda rng, logs, *_: (0.009 * np.exp(logs), logs),
    "proportions": _simulate_proportions,
    "logged": lambda rng, logs, *_: _make_identity_pair((logs + rng.choice([0, 9])).round(1)),
    "mutations": lambda rng, logs, latent, level: _make_identity_pair(latent + 0.4 * level > 1.7),
    "copy_number": lambda rng, logs, latent, _: _make_identity_pair(
        (0.7 * latent).round().clip(-2, 2)
    ),
    "genotypes": _simulate_genotypes,
}


def compute_model_and_ideal_aucs(kind, seed, **options):
    """Return each model's test AUC, and as "ideal" that of a regression on the ideal scale.

    Training uses 30 to 300 patients, up to two of them duplicated. Testing uses 400 others.
    """
    train_count = int(np.exp(np.random.default_rng(seed).uniform(np.log(30), np.log(300))))
    raw, ideal, labels = generate_assay(kind, train_count + 400, seed)
    rows = np.r_[np.arange(train_count), np.arange(seed % 3)]
    frame = pd.DataFrame(raw[np.r_[rows, train_count : len(raw)]]).add_prefix("f")
    frame.index = [f"s{number:04}" for number in frame.index]
    train_labels = pd.Series(labels[rows], frame.index[: len(rows)])
    trained = mocat_mlops.train(
        {kind: frame[: len(rows)]}, train_labels, name=f"{kind}-{seed}", holdout=0, **options
    )
    predictions = {
        name: model.predict({kind: frame[len(rows) :]}) for name, model in trained.models.items()
    }
    probabilities_by_model = {name: table["p_1"].fillna(0.5) for name, table in predictions.items()}
    ideal_model = make_pipeline(
        SimpleImputer(strategy="median", keep_empty_features=True),
        StandardScaler(),
        GridSearchCV(LogisticRegression(), {"alpha": [1000, 100, 10, 1]}, scoring="neg_log_loss"),
    ).fit(ideal[:train_count], labels[:train_count])
    probabilities_by_model["ideal"] = ideal_model.predict_proba(ideal[train_count:])[:, 1]
    return {
        name: roc_auc_score(labels[train_count:], probabilities)
        for name, probabilities in probabilities_by_model.items()
    }
