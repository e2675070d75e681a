"""The tutorial on several cohorts runs on generated cohorts whose platforms differ."""

from pathlib import Path

import pytest
from support.commands import read_csv_table
from support.pooled_cohorts import GENES, generate_tables, write_cohort
from support.shell_examples import read_shell_examples, run_shell_examples

from mocat_mlops import MocatError, Model

EXTERNAL_COHORTS = ["GSE49997", "GSE32062", "GSE30161"]
CONVERSION_BY_COHORT = {
    "TCGA": lambda logs: logs,
    "GSE9891": lambda logs: logs.iloc[:, :-3] + 2,
    "GSE26712": lambda logs: (2**logs).round(),
    "EMTAB386": lambda logs: logs - logs.mean(),
    "GSE49997": lambda logs: (logs - logs.mean()).iloc[:, :-10],
    "GSE32062": lambda logs: (2**logs).round(),
    "GSE30161": lambda logs: 0.5 * logs + 9,
}


@pytest.mark.slow
def test_tutorial_pools_aligns_validates_and_packages():
    for seed, (name, convert) in enumerate(CONVERSION_BY_COHORT.items()):
        clinical, logs = generate_tables(f"{name}-", 70 if name == "TCGA" else 50, seed)
        if name == "EMTAB386":
            clinical["grade"] = None
        write_cohort(name, clinical, convert(logs))
    coefficients = "".join(f"expression:{gene},1\n" for gene in GENES[:2])
    Path("tcga_2011_signature.csv").write_text(f"feature,coefficient\n{coefficients}")

    stdout = run_shell_examples(read_shell_examples("tutorials/several-cohorts.md"))

    assert "EMTAB386 lacks 1 feature of view 'clinical' (grade)" in stdout
    assert "Is it worse at a new site?" in stdout
    pages = (path.read_text("utf-8") for path in Path("registry").rglob("report.html"))
    (training_page,) = (page for page in pages if "Methods, to paste" in page)
    assert "the fused network and the tree ensemble were each averaged" in training_page
    assert "in each of which calibration was repeated" in training_page
    assert "measured as at the adaptation site" in Path("partner/README.md").read_text("utf-8")
    metrics = read_csv_table("validation/metrics.csv")
    linear = metrics[metrics["model"].str.startswith("ovarian-linear")].set_index("cohort")
    assert linear.index.tolist() == [*EXTERNAL_COHORTS, "pooled"]
    assert (linear["test_c_index"] > 0.7).all()
    assert linear.loc["pooled", "test_c_index_gain"] > 0.1
    predictions = read_csv_table("predictions.csv")
    assert predictions["survival_1825"].between(0, 1).sum() == 50
    assert set(predictions["risk_group"]) == {"low", "intermediate", "high"}

    model = Model("registry:/ovarian-linear/prod")
    assert model.info.aligned_views == {"expression": "TCGA"}
    assert model.predict("TCGA")["warnings"].fillna("").eq("").mean() > 0.9
    with pytest.raises(MocatError, match="expects the scale of TCGA"):
        model.predict("GSE32062")
