"""Detection of sites and batches that are confounded with the outcome."""

import re

import numpy as np
import pytest
from support import outcome_files

from mocat_mlops.data.quality.audit import list_findings


def list_confounding_findings(labels, **columns):
    clinical, genes = outcome_files.generate_tables()
    cohort = outcome_files.build_cohort(labels, input_tables=(clinical.assign(**columns), genes))
    return [finding for finding in list_findings(cohort) if "nearly gives away" in finding]


def make_batch_assigner(column):
    """Return a function that assigns a table's rows to batches of 20 by rank in `column`."""
    return lambda table: "p" + (table[column].rank(method="first") // 20).astype(str)


@pytest.mark.parametrize(
    ("labels", "column", "metric_pattern"),
    [
        (outcome_files.CLASSIFICATION, "grade", "accuracy 0.9"),
        ({"numeric": [outcome_files.VIABILITY]}, outcome_files.VIABILITY, "R² 0.9"),
        (outcome_files.SURVIVAL, "months", "C 0.9"),
    ],
)
def test_confounded_batch_column_is_reported(labels, column, metric_pattern):
    (finding,) = list_confounding_findings(
        labels, PlateID=make_batch_assigner(column), seq_batch=np.arange(150) % 7
    )
    assert finding.startswith("Column 'PlateID'")
    assert re.search(metric_pattern, finding)
    assert "name it as `site`" in finding


def test_declared_site_column_is_checked_under_any_name():
    (finding,) = list_confounding_findings(
        outcome_files.JOINT | {"site": "town"}, town=make_batch_assigner("grade")
    )
    assert finding.startswith("The site nearly gives away 'grade'")


def test_anatomical_site_and_per_sample_run_are_not_batches():
    runs = [f"SRR{index}" for index in range(150)]
    assert not list_confounding_findings(
        outcome_files.JOINT, tumor_site=make_batch_assigner("grade"), run=runs
    )
