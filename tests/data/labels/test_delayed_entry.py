"""`labels.entry`: durations and dates, units, and the samples that cannot be used."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from numpy.testing import assert_allclose

from mocat_mlops.data.loaders.cohort_loader import open_cohort, read_cohort
from mocat_mlops.data.loaders.labelled_cohort import read_labelled_cohort
from mocat_mlops.data.manifest.models import Manifest, ViewSpec
from mocat_mlops.errors import MocatError
from mocat_mlops.jobs.common.cohort_predictions import encode_labels
from mocat_mlops.jobs.common.label_series import build_label_spec
from mocat_mlops.outcomes.survival.outcome import Survival

RNG = np.random.default_rng(0)
SAMPLES = pd.Index([f"P{index:03}" for index in range(40)], name="sample")
RNA = pd.DataFrame(RNG.normal(size=(40, 4)), SAMPLES, list("ABCD"))
DAYS = pd.Series(RNG.integers(20, 2000, 40), SAMPLES)
DIED = pd.Series(np.arange(40) % 2, SAMPLES)
ENTRY = (DAYS // 3).where(np.arange(40) % 4 > 0, 0)
START = pd.Series(pd.date_range("2012-01-01", periods=40, freq="17D"), SAMPLES)
DATES = {"start": START, "end": START + pd.to_timedelta(DAYS, "D")}
ENTRY_DATES = START + pd.to_timedelta(ENTRY, "D")
EXPECTED_Y = np.column_stack([DAYS, DIED, ENTRY])


def load_cohort(entries, entry="enrolled", accept=(), **keys):
    RNA.to_csv("rna.csv")
    sites = pd.Series(np.arange(40) // 20, SAMPLES)
    columns = {"days": DAYS, "died": DIED, "hospital": sites, **DATES, entry: entries}
    pd.DataFrame(columns).to_csv("clinical.csv")
    labels = {"file": "clinical.csv", "time": "days", "event": "died", "entry": entry} | keys
    labels = {key: value for key, value in labels.items() if value}
    manifest = {"labels": labels, "views": {"rna": "rna.csv"}, "accept": list(accept)}
    Path("cohort.yaml").write_text(yaml.safe_dump(manifest))
    return open_cohort("cohort.yaml")


@pytest.mark.parametrize(
    ("entries", "time"),
    [
        (ENTRY, "days"),
        (ENTRY, {"start": "start", "end": "end"}),
        (ENTRY_DATES, {"start": "start", "end": "end"}),
    ],
)
def test_entry_is_the_third_column_of_the_targets(entries, time):
    cohort = load_cohort(entries, time=time)
    assert_allclose(cohort.y, EXPECTED_Y)
    assert cohort.outcome.entry == "enrolled"


def test_an_entry_before_the_origin_is_no_delay(caplog):
    assert_allclose(load_cohort(ENTRY.where(ENTRY > 0, -DAYS // 7)).y, EXPECTED_Y)
    assert "before the origin for 10 samples" in caplog.text


@pytest.mark.parametrize(
    ("entries", "keys", "message"),
    [
        (ENTRY_DATES, {}, "'enrolled' holds dates"),
        (ENTRY, {"entry": "months_to_biopsy"}, "is in months, but the time 'days' is in days"),
        (ENTRY.where(ENTRY > 0, -999), {}, "code for a missing value"),
        (ENTRY, {"time": None, "event": None, "column": "died"}, "it needs `time` too"),
        (DAYS, {"entry": "days"}, "'days' is named as an outcome twice"),
    ],
)
def test_an_invalid_entry_column_is_rejected(entries, keys, message):
    with pytest.raises(MocatError, match=message):
        load_cohort(entries, **keys)


@pytest.mark.parametrize(
    ("entry", "finding", "message", "reason"),
    [
        (np.nan, "missing_entry", "is empty for 1 of 40", "with no entry"),
        (DAYS["P001"], "late_entry", "is not before the time 'days'", "entry is not before"),
    ],
)
def test_an_unusable_entry_stops_unless_accepted_and_is_counted(entry, finding, message, reason):
    entries = ENTRY.mask(SAMPLES == "P001", entry)
    with pytest.raises(MocatError, match=f"{message}.*P001.*{finding}"):
        load_cohort(entries)
    cohort = load_cohort(entries, accept=[finding])
    assert_allclose(cohort.y, np.delete(EXPECTED_Y, 1, 0))
    (exclusion,) = (exclusion for exclusion in cohort.exclusions if "P001" in exclusion.names)
    assert reason in exclusion.reason


def test_the_python_api_takes_an_entry_of_timedeltas():
    spec = build_label_spec({"time": DAYS, "event": DIED, "entry": pd.to_timedelta(ENTRY, "D")})
    RNA.to_csv("rna.csv")
    manifest = Manifest(name="test", views={"rna": ViewSpec(file=Path("rna.csv"))}, labels=spec)
    assert_allclose(read_cohort(manifest).y, EXPECTED_Y)


def test_a_model_without_entry_is_tested_with_the_entry_and_sites_of_the_cohort():
    schema = load_cohort(ENTRY, site="hospital", time_unit="days").schema
    model_outcome = Survival("weeks", "dead", time_unit="weeks")
    y = encode_labels(read_labelled_cohort("cohort.yaml", schema), model_outcome).y
    assert_allclose(y, np.c_[EXPECTED_Y / [7, 1, 7], np.arange(40) // 20])
