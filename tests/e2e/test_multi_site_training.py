"""Training on files with a site column stores a site correction and new-site metrics."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.commands import QUICK_OPTIONS, find_runs, run_mocat
from support.multi_site_cohort import generate_site_cohort

from mocat_mlops import Model


@pytest.mark.slow
def test_training_with_sites_stores_correction_and_new_site_metrics():
    cohort = generate_site_cohort((60,) * 3, "level", case_fraction=(0.25, 0.75, 0.4))
    directory = Path("labs")
    directory.mkdir()
    genes = pd.DataFrame(cohort.values, cohort.samples, cohort.schema.views["rna"])
    genes.rename_axis("sample").to_csv("labs/rna.csv")
    genes.iloc[:0, :-2].rename_axis("sample").to_csv("theirs.csv")
    labels = pd.DataFrame({"sample": cohort.samples, "label": cohort.labels, "lab": cohort.sites})
    labels.to_csv("labs/labels.csv", index=False)
    (directory / "cohort.yaml").write_text(
        "labels: {file: labels.csv, site: lab}\nviews: {rna: rna.csv}"
    )
    options = ("--shared-with", "theirs.csv", "--panel", "3", "--holdout", "0.1")
    options += ("--set", "correction=centre")
    result = run_mocat("train", "--dataset", "labs", *QUICK_OPTIONS, *options)
    assert "Is it worse at a new site?" in result.output

    linear, panel = (Model(f"registry:/mocat-{name}/1") for name in ("linear", "panel"))
    assert linear.info.preprocessing["rna"]["correction"] == "centre"
    assert len(linear.info.views["rna"]) == 58
    assert len(panel.info.views["rna"]) <= 3
    for metrics in (
        linear.info.metrics,
        panel.info.metrics,
        find_runs("model", "mocat")[0].data.metrics,
    ):
        assert metrics["new_site_auc_low"] < metrics["new_site_auc"] < metrics["new_site_auc_high"]
        assert {"known_site_auc", "test_auc"} <= metrics.keys()
    assert "Each site" in next(Path().rglob("report.html")).read_text("utf-8")

    biomarkers_result = run_mocat(
        "biomarkers", "--dataset", "labs", "--model", "mocat-linear/1", "-o", "m.csv"
    )
    assert len(pd.read_csv("m.csv")) == 58, biomarkers_result.output

    probabilities = linear.predict(genes)["p_case"].to_numpy()
    assert np.allclose(linear.predict(genes[:1])["p_case"], probabilities[0], atol=1e-5)
    assert np.allclose(linear.pipeline().predict_proba(genes)[:, 0], probabilities, atol=1e-4)
    shifted_probabilities = linear.predict(genes + 1, force=True)["p_case"]
    assert np.corrcoef(shifted_probabilities, probabilities)[0, 1] > 0.99
