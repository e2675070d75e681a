"""A generated study with every transform, categories, and every kind of outcome."""

from pathlib import Path

import numpy as np
import pandas as pd
import yaml

from mocat_mlops.data.loaders.cohort_loader import open_cohort

VIEWS = {
    "clinical": {"categorical": ["receptor", "sex"], "missing": ["-999", "not done"]},
    "rna": {"transform": "counts"},
    "protein": {"transform": "intensity"},
    "taxa": {"transform": "log_ratio"},
    "meth": {"transform": "m_value", "max_sample_missing": 0.5},
    "+lipids": {"transform": "log"},
}
ALL_OUTCOMES = {
    "column": "status",
    "numeric": ["purity", "ic50", "viability"],
    "time": "days",
    "event": "died",
}
FEATURE_COUNT = 30


def generate_patients(count, seed):
    """Return feature and label tables. Each assay's first feature correlates with the disease."""
    rng = np.random.default_rng(seed)
    samples = pd.Index([f"P{seed}-{number:03}" for number in range(count)], name="sample")
    disease = rng.normal(size=count)

    def draw_noisy_signal(deviation=0.5):
        return disease + rng.normal(0, deviation, count)

    def draw_log_values(low, high):
        values = rng.normal(np.linspace(low, high, FEATURE_COUNT), 0.5, (count, FEATURE_COUNT))
        values[:, 0] = (low + high) / 2 + draw_noisy_signal(0.8)
        return values

    taxa = np.exp(draw_log_values(0, 4))
    protein = np.exp(draw_log_values(9, 14))
    assays = {
        "rna": rng.poisson(np.exp(draw_log_values(1, 7)) * rng.uniform(0.5, 2, (count, 1))),
        "protein": protein * (protein > 9000),
        "taxa": taxa / taxa.sum(1, keepdims=True),
        "meth": 1 / (1 + np.exp(draw_log_values(-2, 2))),
        "+lipids": np.exp(draw_log_values(0, 3)),
    }
    receptor = np.where(draw_noisy_signal() > 0, "+ve", "=none").astype(object)
    receptor[:3] = "rare", "rarer", "rarest"
    clinical = {"age": 60 + 5 * draw_noisy_signal(1), "receptor": receptor}
    views = {"clinical": pd.DataFrame(clinical | {"sex": rng.choice(["F", "T"], count)})}
    views |= {
        view: pd.DataFrame(matrix).add_prefix(view[-3:] + " é") for view, matrix in assays.items()
    }
    rows = pd.concat([table.add_prefix(f"{view}:") for view, table in views.items()], axis=1)
    days = rng.exponential(500 * np.exp(-disease))
    labels = {
        "status": np.where(draw_noisy_signal() > 0, "case", "control"),
        "stage": np.array(["I", "II", "III"])[np.digitize(draw_noisy_signal(), [-0.5, 0.5])],
        "purity": 0.6 + 0.1 * draw_noisy_signal(),
        "ic50": np.exp(1.2 * draw_noisy_signal()),
        "viability": 100 - np.exp(1.2 * draw_noisy_signal()),
        "days": days.clip(max=1000).round() + 1,
        "died": (days < 1000) * 1,
    }
    return rows.set_axis(samples).copy(), pd.DataFrame(labels, samples)


def split_by_view(rows):
    views = dict.fromkeys(name.partition(":")[0] for name in rows)
    return {
        view: rows.loc[:, rows.columns.str.startswith(f"{view}:")].rename(
            columns=lambda name: name.partition(":")[2]
        )
        for view in views
    }


def write_study(directory, rows, labels, outcomes, **view_overrides):
    """Write a cohort to `directory`, and return the path of its manifest.

    `view_overrides` maps a view's name to settings that override those in `VIEWS`.
    """
    Path(directory).mkdir()
    labels.to_csv(f"{directory}/labels.csv")
    views = {}
    for index, (view, table) in enumerate(split_by_view(rows).items()):
        table.to_csv(f"{directory}/{index}.csv")
        views[view] = {"file": f"{index}.csv", **VIEWS[view], **view_overrides.get(view, {})}
        if "categorical" in views[view]:
            views[view]["categorical"] = list(table.select_dtypes(exclude="number"))
    manifest = Path(directory, "cohort.yaml")
    manifest.write_text(
        yaml.safe_dump({"labels": {"file": "labels.csv", **outcomes}, "views": views})
    )
    return manifest


def with_missing_values(rows):
    return rows.mask(np.random.default_rng(0).random(rows.shape) < 0.03)


def create_mixed_cohort():
    """Write a cohort with every outcome and transform to the directory `study`, and open it."""
    rows, labels = generate_patients(60, 0)
    view_overrides = {"+lipids": {"correction": "centre"}, "meth": {"impute": "knn"}}
    return open_cohort(
        str(write_study("study", with_missing_values(rows), labels, ALL_OUTCOMES, **view_overrides))
    )
