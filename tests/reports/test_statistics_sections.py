"""The cohort table, the regression tables and the plots' data, from synthetic predictions."""

import csv
import io
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax

from mocat_mlops.evaluation.assessment import assess_predictions
from mocat_mlops.evaluation.patient_data import PatientData
from mocat_mlops.outcomes.classification.outcome import Classification
from mocat_mlops.outcomes.survival.outcome import Survival
from mocat_mlops.outcomes.survival.targets import build_targets
from mocat_mlops.reports.document.formatting import format_estimate
from mocat_mlops.reports.document.html import Figure, Report, Section
from mocat_mlops.reports.plots import embeddings
from mocat_mlops.reports.plots.inputs import PlotInput
from mocat_mlops.reports.plots.kaplan_meier import plot_kaplan_meier_curves
from mocat_mlops.reports.plots.survival import build_calibration_plots
from mocat_mlops.reports.sections.cohort_table import build_cohort_section
from mocat_mlops.reports.sections.horizons import build_horizon_sections
from mocat_mlops.reports.sections.statistics import build_statistics_sections, describe_statistics

ROW_COUNT = 120
GROUPS = np.arange(ROW_COUNT).astype(str)


@pytest.fixture(scope="module")
def survival_study():
    """Return patients of two sites, of which the second lacks age, and a model's assessment."""
    rng = np.random.RandomState(0)
    risks = rng.randn(ROW_COUNT, 1)
    event_times = rng.exponential(30 * np.exp(-risks[:, 0]))
    censoring_times = rng.uniform(5, 90, ROW_COUNT)
    sites = np.repeat(["first", "second"], ROW_COUNT // 2)
    y = build_targets(np.minimum(event_times, censoring_times), event_times < censoring_times)
    outcome = Survival("months", "died").fit_targets(y).fit_thresholds(y, risks)
    outcome = outcome.with_metric_horizons([12, 24], y)
    clinical = {
        "age": np.where(sites == "first", rng.normal(60, 10, ROW_COUNT), np.nan),
        "histology": np.array(["Jane's"] + ["serous", "serous", "clear"] * 40)[:ROW_COUNT],
    }
    patients = PatientData(outcome.attach_sites(y, sites), GROUPS, sites, clinical)
    return patients, assess_predictions(outcome, patients.y, risks, GROUPS, 20)


def read_csv_files(sections):
    files = Report("", "", [], sections).render_files()
    return {
        name: list(csv.DictReader(io.StringIO(content.decode())))
        for name, content in files.items()
        if name.endswith(".csv")
    }


def test_cohort_table_has_each_site_and_its_missing_values(survival_study):
    patients, assessment = survival_study
    section = build_cohort_section(assessment.outcome, patients)
    cells = {label: cells for label, *cells in section.table}
    assert cells[""] == ["All", "first", "second"]
    assert cells["age"][2] == "-"
    assert cells["age: (not known)"] == ["60 (50%)", "0 (0%)", "60 (100%)"]
    assert "Median follow-up, by reverse Kaplan-Meier (months)" in cells
    assert "Jane" not in str(section.table)


def test_tables_and_csv_files_have_the_same_hazard_ratios(survival_study):
    patients, assessment = survival_study
    sections = build_statistics_sections(patients, {"Mine": assessment})
    files = read_csv_files(sections)
    score, *clinical = files["associations.csv"]
    assert [row["term"] for row in clinical] == [
        "age, per unit",
        "histology: clear, against serous",
    ]
    adjusted = [float(score[f"adjusted{suffix}"]) for suffix in ("", "_low", "_high")]
    assert adjusted[1] < np.e < adjusted[2]
    assert sections[-1].table[1][3] == format_estimate(adjusted, ".2f")
    assert [row["samples"] for row in files["risk_groups.csv"]] == ["40"] * 3
    methods = " ".join(describe_statistics(assessment.outcome, patients))
    assert "within 2 strata" in methods
    assert "cluster-robust" not in methods


def test_horizon_table_has_the_brier_score_beside_the_null_model(survival_study):
    _, assessment = survival_study
    (section,) = build_horizon_sections({"Mine": assessment})
    _, _, last_row = section.table
    assert last_row[:2] == ["24 months", "Mine"]
    assert last_row[3] == format_estimate(assessment.estimates["brier_at_24"])
    assert last_row[4] == f"{assessment.estimates['null_brier_at_24'].value:.3f}"


def test_each_of_three_classes_has_an_odds_ratio_against_the_rest():
    y = np.arange(ROW_COUNT) % 3
    predictions = softmax(np.eye(3)[y] + np.random.RandomState(0).randn(ROW_COUNT, 3), axis=1)
    assessment = assess_predictions(Classification(["a", "b", "c"]), y, predictions, GROUPS, 20)
    patients = PatientData(y, GROUPS, np.full(ROW_COUNT, ""))
    rows = read_csv_files(build_statistics_sections(patients, {"Mine": assessment}))
    assert [row["outcome"] for row in rows["associations.csv"]] == ["a", "b", "c"]
    assert all(float(row["unadjusted_low"]) > 1 for row in rows["associations.csv"])


def test_kaplan_meier_data_stop_where_few_are_at_risk_and_hold_no_exact_time(survival_study):
    patients, assessment = survival_study
    # These cut points leave the high-risk group empty.
    outcome = replace(assessment.outcome, risk_thresholds=[0, 99])
    model = PlotInput(outcome, assessment.predictions)
    plot = plot_kaplan_meier_curves(patients.y, GROUPS, {"Mine": model})
    rows = read_csv_files([Section("", figures=[Figure("curves", "", plot)])])["figures/curves.csv"]
    assert {row["risk_group"] for row in rows} == {"low", "intermediate"}
    assert min(int(row["at_risk"]) for row in rows) >= 5
    assert sum(int(row["censored"]) for row in rows) > 0
    assert not {record["time"] for record in plot.records} & set(patients.y[:, 0])
    assert b"Time (months)" in plot.svg


def test_calibration_has_no_point_beyond_the_follow_up(survival_study):
    _, assessment = survival_study
    y = build_targets(np.full(ROW_COUNT, 5), np.zeros(ROW_COUNT))
    model = PlotInput(replace(assessment.outcome, metric_horizons=[12]), assessment.predictions)
    calibration, _ = build_calibration_plots(y, GROUPS, {"Mine": model})
    assert calibration.plot.records == []


def test_embedding_does_not_depend_on_the_order_of_the_samples():
    points = np.random.RandomState(0).randn(20, 2)
    labels = np.arange(20) % 2
    forward, backward = (
        embeddings.plot_embedding({"All": (points[::step], labels[::step])}, ["a", "b"])
        for step in (1, -1)
    )
    assert forward == backward
