"""The performance sections of a report, from synthetic predictions."""

import re
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from mocat_mlops.evaluation.assessment import assess_model
from mocat_mlops.evaluation.decision_curves import compute_net_benefit
from mocat_mlops.evaluation.intervals import Estimate
from mocat_mlops.evaluation.survival_statistics import compute_kaplan_meier_band
from mocat_mlops.outcomes.classification.outcome import Classification
from mocat_mlops.outcomes.joint.outcome import Joint
from mocat_mlops.outcomes.regression.outcome import Regression
from mocat_mlops.outcomes.survival.outcome import Survival
from mocat_mlops.reports.document.html import Report
from mocat_mlops.reports.sections.performance import build_performance_sections
from mocat_mlops.reports.sections.threshold import build_threshold_sections

BINARY_OUTCOME = Classification(["healthy", "ill"], "ill")


def assess_predictions(outcome, y, predictions):
    return assess_model(outcome, y, predictions, np.arange(len(y)).astype(str), (), 0.9)


def build_sections(y, assessment, subgroups):
    groups = np.arange(len(y)).astype(str)
    return build_performance_sections(y, groups, subgroups, {"Mine": assessment}, "some patients")


def extract_plot_labels(sections, name):
    plots = [plot for section in sections for plot in section.figures]
    (svg,) = (plot.plot.svg for plot in plots if plot.name == name)
    return re.findall(r">([^<>\n]+)</text>", svg.decode())


def test_the_threshold_decides_the_confusion_matrix_and_each_subgroup():
    y = np.repeat([0, 0, 1, 1], [31, 9, 7, 13])
    p_ill = np.repeat([0.1, 0.4, 0.4, 0.8], [31, 9, 7, 13])
    outcome = replace(BINARY_OUTCOME, sensitivity=0.9, threshold=0.3)
    site = np.array(["<b>A</b>", "B"] * 29 + ["Jane's clinic", ""])
    sections = build_sections(
        y, assess_predictions(outcome, y, np.c_[1 - p_ill, p_ill]), {"site": site}
    )
    assert " ".join(extract_plot_labels(sections, "confusion")).count("31 9 0 20") == 1
    by_title = {section.title: section for section in sections}
    threshold_text = by_title["The threshold"].paragraphs[0]
    assert (
        "sensitivity from 0.650 to 1.000, and the specificity from 1.000 to 0.775" in threshold_text
    )
    assert "resamples" not in threshold_text
    prevalences, ppv, _ = next(
        section.table for section in sections if section.table[:1] and "1%" in section.table[0]
    )
    assert ppv[prevalences.index("10%")] == f"{0.1 / (0.1 + 0.225 * 0.9):.3f}"
    _, site_a_row, _, *rare_site_rows = by_title["Subgroups"].table
    assert (site_a_row[1], site_a_row[4][:5], site_a_row[-1]) == ("29", "0.800", "small group")
    assert [row[-1] for row in rare_site_rows] == ["too few to estimate"] * 2
    page = Report("", "", [], sections).render_files()["report.html"].decode()
    assert "Jane" not in page
    assert "site: &lt;b&gt;A" in page


def test_thresholds_are_compared_on_the_same_predictions():
    y = np.repeat([0, 0, 1, 1], [36, 4, 5, 15])
    p_ill = np.repeat([0.1, 0.8, 0.1, 0.8], [36, 4, 5, 15])
    outcome = replace(BINARY_OUTCOME, sensitivity=0.9, threshold=0.499)
    assessment = assess_predictions(outcome, y, np.c_[1 - p_ill, p_ill])
    resampled_estimates = {"tpr": Estimate(0.88, 0.6, 1.0), "tnr": Estimate(0.85, 0.7, 1.0)}
    assessment = replace(assessment, estimates={**assessment.estimates, **resampled_estimates})
    section = next(
        build_threshold_sections(y, {"Mine": (outcome, assessment.predictions)}, assessment)
    )
    (text,) = section.paragraphs
    assert "sensitivity from 0.750 to 0.750, and the specificity from 0.900 to 0.900" in text
    assert "means over resamples" in text
    assert ["0.499, in use", "0.880 (0.600 to 1.000)"] in [row[:2] for row in section.table]


def test_each_component_of_a_joint_outcome_has_its_plots():
    rng = np.random.RandomState(0)
    risk = np.linspace(-1, 1, 60)
    y = np.c_[risk + rng.randn(60), rng.exponential(np.exp(-risk)), rng.rand(60) < 0.7]
    y[:5, 0] = np.nan
    outcome = Joint([Regression("dose"), Survival("years", "died")]).fit_targets(y)
    predictions = np.c_[risk, risk]
    outcome = outcome.fit_thresholds(y, predictions)
    sections = build_sections(y, assess_predictions(outcome, y, predictions), {})
    assert "Observed dose" in extract_plot_labels(sections, "predicted_1")
    curves = extract_plot_labels(sections, "kaplan_meier_2")
    assert [curves[curves.index(group) + 1] for group in ("low", "high")] == ["20", "20"]
    assert "Observed risk" in extract_plot_labels(sections, "calibration_2")


def test_kaplan_meier_confidence_band_matches_scipy():
    rng = np.random.RandomState(1)
    y = np.c_[rng.randint(1, 15, 80), rng.rand(80) < 0.6]
    curve = stats.ecdf(stats.CensoredData.right_censored(y[:, 0], y[:, 1] == 0)).sf
    band = curve.confidence_interval(method="log-log")
    times = np.array([2.0, 5.5, 11])
    expected = [function.evaluate(times) for function in (curve, band.low, band.high)]
    assert compute_kaplan_meier_band(y, np.arange(80), times) == pytest.approx(
        np.array(expected), abs=1e-4
    )


def test_net_benefit_counts_a_false_positive_by_the_odds_of_the_threshold():
    is_ill = np.array([True, True, False, False])
    risks = np.array([0.9, 0.1, 0.3, 0.1])
    assert compute_net_benefit(is_ill, risks, np.array([0.2, 0.5])) == pytest.approx(
        [0.75 / 4, 0.25]
    )
