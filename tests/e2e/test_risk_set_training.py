"""Training with sites, delayed entry and a horizon, from the files to the registered metrics."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.commands import QUICK_OPTIONS, get_error_message, run_mocat

from mocat_mlops import Model
from mocat_mlops.outcomes.survival.concordance import compute_concordances
from mocat_mlops.outcomes.survival.targets import build_targets


@pytest.fixture
def labels():
    """Write a cohort in which eight genes give the risk, and one gives away a high-risk site."""
    rng = np.random.default_rng(0)
    sites = np.arange(300) % 2
    risk = rng.normal(size=300)
    genes = pd.DataFrame(rng.normal(size=(300, 8)) + risk[:, None]).add_prefix("gene")
    genes["site_marker"] = sites + rng.normal(size=300) / 10
    event_days = np.ceil(rng.exponential(1500 * np.exp(-risk - 1.5 * sites)))
    entries = rng.integers(-300, 400, 300).clip(0)
    days = np.minimum(event_days, entries + rng.integers(30, 3000, 300))
    table = pd.DataFrame({"days": days, "died": days == event_days, "joined": entries})
    table["lab"] = sites
    table["split"] = np.where(np.arange(300) < 200, "train", "test")
    table = table[entries < days].rename("P{:03}".format).rename_axis("sample")
    table.to_csv("labels.csv")
    genes.rename("P{:03}".format).loc[table.index].to_csv("rna.csv")
    Path("cohort.yaml").write_text(
        "labels: {file: labels.csv, time: days, event: died, entry: joined, site: lab}\n"
        "views: {rna: rna.csv}"
    )
    return table


@pytest.mark.slow
def test_training_reports_within_site_metrics_at_the_horizon(labels):
    arguments = ("train", "--dataset", "cohort.yaml", *QUICK_OPTIONS, "--trials", "1")
    assert "outside what the follow-up" in get_error_message(*arguments, "--horizon", "9000")
    result = run_mocat(*arguments, "--horizon", "365", "--predictions", "predictions.csv")
    assert "Observed/expected risk" in result.output

    model = Model("registry:/mocat-linear/1")
    assert list(model.info.outcome.metric_horizons) == [365]
    metrics = model.info.metrics
    assert 0.5 < metrics["test_auc_at_365_low"] < metrics["test_auc_at_365"]
    predictions = pd.read_csv("predictions.csv", index_col="sample")
    risk = predictions.query("model == 'mocat-linear' and split == 'test'")["risk"]
    test = labels.loc[risk.index]
    y = build_targets(test["days"], test["died"], test["joined"], test["lab"])
    expected, _ = compute_concordances(y, risk.to_numpy(), np.ones((1, len(y))), 365)
    assert metrics["test_c_index"] == pytest.approx(expected[0], abs=1e-4)
    # The site raises the log hazard by 1.5, which a stratified model does not learn.
    assert abs(risk.groupby(test["lab"]).mean().diff().iloc[-1]) < 0.75
