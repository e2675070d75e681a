"""Survival times, missing-value codes and the layout of the labels table."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from numpy.testing import assert_allclose, assert_array_equal
from support.commands import get_error_message, run_mocat

from mocat_mlops.data.labels.dates import parse_dates
from mocat_mlops.data.labels.missing_codes import find_numeric_codes
from mocat_mlops.data.loaders.cohort_loader import open_cohort, read_cohort
from mocat_mlops.data.manifest.models import Manifest, ViewSpec
from mocat_mlops.data.quality.accounting import check_samples
from mocat_mlops.errors import MocatError, format_suggestion
from mocat_mlops.jobs.common.label_series import build_label_spec

RNG = np.random.default_rng(0)
SAMPLES = pd.Index([f"P{index:03}" for index in range(60)], name="sample")
RNA = pd.DataFrame(RNG.normal(size=(60, 4)), SAMPLES, list("ABCD"))
DAYS = pd.Series(RNG.integers(20, 2000, 60), SAMPLES)
DIED = pd.Series(np.arange(60) % 2, SAMPLES)
START = pd.Series(pd.date_range("2012-01-01", periods=60, freq="17D"), SAMPLES)
END = START + pd.to_timedelta(DAYS, "D")
EXPECTED_Y = np.column_stack([DAYS, DIED])
DATES = {"start": "diagnosis_date", "end": "last_contact_date"}
TWO_TIMES = {
    "vital_status": DIED.map({0: "Alive", 1: "Dead"}),
    "days_to_death": DAYS.where(DIED == 1),
    "days_to_last_follow_up": DAYS.where(DIED == 0, DAYS // 2),
}


def write_tables(columns, file="clinical.csv"):
    RNA.to_csv("rna.csv")
    table = columns if isinstance(columns, pd.DataFrame) else pd.DataFrame(columns).reset_index()
    table.to_csv(file, index=False, sep="," if file.endswith(".csv") else "\t")


def load_cohort(columns, accept=(), file="clinical.csv", **keys):
    write_tables(columns, file)
    manifest = {"labels": {"file": file, **keys}, "views": {"rna": "rna.csv"}, "accept": accept}
    Path("cohort.yaml").write_text(yaml.safe_dump(manifest))
    return open_cohort("cohort.yaml")


def draft_cohort(columns, *options):
    write_tables(columns)
    run_mocat("data", "init", ".", *options)
    return open_cohort("cohort.yaml")


def format_dates(date_format):
    if date_format == "excel":
        dates = [(column - pd.Timestamp("1899-12-30")).dt.days for column in (START, END)]
    elif date_format == "unix":
        dates = [(column - pd.Timestamp(0)) // pd.Timedelta(seconds=1) for column in (START, END)]
    else:
        dates = [column.dt.strftime(date_format) for column in (START, END)]
    return dict(zip(DATES.values(), dates, strict=True)) | {"died": DIED}


@pytest.mark.parametrize(
    "date_format",
    ["%Y%m%d", "excel", "%Y-%m-%d %H:%M:%S", "%d/%m/%Y", "%m/%d/%y", "%d%b%Y", "%m%d%Y", "unix"],
)
def test_dates_are_subtracted_and_never_read_as_durations(date_format):
    cohort = load_cohort(format_dates(date_format), time=DATES, event="died")
    assert_array_equal(cohort.y, EXPECTED_Y)
    assert cohort.outcome.time_unit == "days"
    with pytest.raises(MocatError, match=r"time: {start: diagnosis_date, end: last_contact_date}"):
        load_cohort(format_dates(date_format), time="last_contact_date", event="died")


def test_dates_are_converted_to_the_time_unit():
    cohort = load_cohort(format_dates("%F"), time=DATES, time_unit="weeks", event="died")
    assert_allclose(cohort.y[:, 0], DAYS / 7, rtol=1e-6)
    assert cohort.outcome.time_unit == "weeks"


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["01/02/2013", "03/04/2015"], "could be day first or month first"),
        (["13/02/2013", "02/13/2015"], "is not a date"),
        (["2013", "2015"], "is not supported"),
        (["2013-04-17", "9999-12-31"], r"missing: \[9999-12-31\]"),
        (["20130417", "99999999"], r"missing: \[99999999\]"),
        (["2013-04-17", "2014-04-17", "1970-01-01"], r"missing: \[1970-01-01\]"),
        (["2013-04-17", "19000"], "unknown epoch"),
        ([*(f"2013-04-0{day}" for day in range(1, 7)), "17/04/2013"], "swapped"),
    ],
)
def test_ambiguous_or_invalid_dates_are_rejected(cells, message):
    with pytest.raises(MocatError, match=message):
        parse_dates(cells, "labels.csv")


def test_an_end_before_the_start_is_rejected():
    time = {"start": "last_contact_date", "end": "diagnosis_date"}
    with pytest.raises(MocatError, match="is before 'last_contact_date'"):
        load_cohort(format_dates("%F"), time=time, event="died")


def test_init_drafts_the_start_date():
    cohort = draft_cohort(format_dates("%Y%m%d"), "--time", "last_contact_date", "--event", "died")
    assert_array_equal(cohort.y, EXPECTED_Y)


def test_init_requires_start_if_two_date_columns_match():
    columns = format_dates("%F") | {"surgery_date": START + pd.Timedelta(days=9)}
    options = ["--time", "last_contact_date", "--event", "died"]
    write_tables(columns)
    assert "diagnosis_date or surgery_date" in get_error_message("data", "init", ".", *options)
    cohort = draft_cohort(columns, *options, "--start", "surgery_date")
    assert_array_equal(cohort.y[:, 0], DAYS - 9)


def test_init_drafts_two_time_columns():
    assert_array_equal(draft_cohort(TWO_TIMES, "--label", "vital_status").y, EXPECTED_Y)


def test_an_empty_column_is_not_a_follow_up_time_candidate():
    columns = TWO_TIMES | {"lost_follow_up": np.nan}
    assert_array_equal(draft_cohort(columns, "--label", "vital_status").y, EXPECTED_Y)


def test_init_drafts_a_start_with_two_end_dates():
    columns = {
        "died": DIED,
        "diagnosis_date": START,
        "death_date": END.where(DIED == 1),
        "last_contact_date": END.where(DIED == 0, START),
    }
    assert_array_equal(
        draft_cohort(columns, "--time", "death_date", "--event", "died").y, EXPECTED_Y
    )


@pytest.mark.parametrize("time", ["days_to_death", "days_to_last_follow_up"])
def test_one_of_two_time_columns_is_rejected(time):
    with pytest.raises(
        MocatError, match=r"{event: days_to_death, censored: days_to_last_follow_up}"
    ):
        load_cohort(TWO_TIMES, time=time, event={"column": "vital_status", "value": "Dead"})


def test_the_time_to_relapse_is_not_paired_with_death():
    columns = {"died": DIED, "follow_up_days": DAYS, "relapse_days": (DAYS // 2).where(DIED == 1)}
    assert_array_equal(load_cohort(columns, time="follow_up_days", event="died").y, EXPECTED_Y)


def test_times_missing_only_for_events_are_rejected_until_accepted():
    columns = {"days": DAYS.mask((DIED == 1) & (np.arange(60) < 18)), "died": DIED}
    with pytest.raises(MocatError, match="empty for 9 of the 30 events"):
        load_cohort(columns, time="days", event="died")
    assert len(load_cohort(columns, ["missing_time"], time="days", event="died").samples) == 51


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"time": {"start": "days"}}, "labels.time: expected the keys `start` and `end`"),
        ({"time": {"strat": "days"}}, "Did you mean 'start'"),
        ({"time": "days", "time_unit": "day"}, "Did you mean 'days'"),
    ],
)
def test_manifest_errors_name_the_key(keys, message):
    with pytest.raises(MocatError, match=message):
        load_cohort({"days": DAYS, "died": DIED}, event="died", **keys)


@pytest.mark.parametrize(
    "time",
    [
        END - START,
        {"start": START, "end": END},
        {"start": START, "event": END.where(DIED == 1), "censored": END.where(DIED == 0)},
        {"event": TWO_TIMES["days_to_death"], "censored": TWO_TIMES["days_to_last_follow_up"]},
    ],
)
def test_python_api_accepts_each_time_specification(time):
    RNA.to_csv("rna.csv")
    spec = build_label_spec({"time": time, "event": DIED}, "days")
    views = {"rna": ViewSpec(file=Path("rna.csv"))}
    cohort = read_cohort(Manifest(name="cohort", views=views, labels=spec))
    assert_array_equal(cohort.y, EXPECTED_Y)
    assert cohort.outcome.time_unit == "days"


@pytest.mark.parametrize("name", ["CNSR", "os_cnsr", "event_free"])
def test_a_censoring_flag_is_not_read_as_the_event(name):
    with pytest.raises(MocatError, match=f"column: {name}, value: 0"):
        load_cohort({"days": DAYS, name: 1 - DIED}, time="days", event=name)


def test_init_uses_cnsr_0_as_the_event():
    cohort = draft_cohort({"AVAL": DAYS, "CNSR": 1 - DIED}, "--time", "AVAL", "--event", "CNSR")
    assert_array_equal(cohort.y, EXPECTED_Y)


@pytest.mark.parametrize(
    ("first_status", "event_value", "message"),
    [("Alive", "Alive", "would be reversed"), ("Unknown", "Dead", r"missing: \[Unknown\]")],
)
def test_reversed_or_unknown_event_value_is_rejected(first_status, event_value, message):
    columns = {"days": DAYS, "status": [first_status, *TWO_TIMES["vital_status"][1:]]}
    with pytest.raises(MocatError, match=message):
        load_cohort(columns, time="days", event={"column": "status", "value": event_value})


def test_status_prefix_selects_the_event_and_column_stem_selects_the_time():
    columns = {
        "OS_STATUS": DIED.map({1: "0:LIVING", 0: "1:DECEASED"}),
        "OS_MONTHS": DAYS + 1,
        "DSS_STATUS": DIED.map({0: "0:ALIVE OR DEAD TUMOR FREE", 1: "1:DEAD WITH TUMOR"}),
        "DSS_MONTHS": DAYS,
    }
    assert_array_equal(draft_cohort(columns, "--label", "DSS_STATUS").y, EXPECTED_Y)
    with pytest.raises(MocatError, match="time: DSS_MONTHS"):
        load_cohort(columns, column="DSS_STATUS")


@pytest.mark.parametrize(
    ("keys", "code"), [({"time": "value", "event": "died"}, 99999), ({"numeric": "value"}, -999)]
)
def test_a_missing_value_code_is_rejected_until_declared_or_accepted(keys, code):
    columns = {"value": DAYS.mask(np.arange(60) < 14, code), "died": DIED}
    with pytest.raises(MocatError, match=rf"missing: \[{code}\]"):
        load_cohort(columns, **keys)
    assert len(load_cohort(columns, missing=[code], **keys).samples) == 46
    assert len(load_cohort(columns, ["missing_code:value"], **keys).samples) == 60


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([*range(18, 40), 99, 99, -9, -9], ["-9", "99"]),
        ([*range(10, 3000, 50), *[999] * 6], ["999"]),
        ([*range(10, 3000, 50), 999], []),
        ([*range(40, 96), 99, 99], []),
        ([*range(-5, 6), -1, -1, -7], []),
        ([*range(20, 40), *[0] * 6], ["0"]),
        ([*range(20, 40), *[-2] * 6, *[-3] * 5, *[1000] * 4], ["-3", "-2", "1000"]),
        ([*range(1, 40), *[0] * 30], []),
        ([*range(20, 40), *[0] * 60], []),
        ([-1, 0, 1] * 10, []),
        ([6, 7, 9] * 10, []),
    ],
)
def test_missing_codes_are_distinguished_from_valid_values(values, expected):
    assert find_numeric_codes(map(str, values)) == expected


@pytest.mark.parametrize(
    ("file", "column", "labels"),
    [("study.psam", "PHENO1", ["0", "1", "2"]), ("clinical.csv", "grade", ["GX", "G1", "G2"])],
)
def test_a_standard_code_for_a_missing_class_is_not_a_class(file, column, labels):
    columns = {column: pd.Series(labels * 20, SAMPLES)}
    cohort = load_cohort(columns, file=file, column=column)
    assert (list(cohort.outcome.classes), len(cohort.samples)) == (labels[1:], 40)
    assert len(load_cohort(columns, file=file, column=column, classes=labels).samples) == 60


def test_init_selects_the_id_column_that_matches_the_views():
    table = pd.DataFrame(
        {"case_id": [f"{index:08x}-uuid" for index in range(60)], "submitter": SAMPLES}
    )
    cohort = draft_cohort(table.assign(response=DIED.to_numpy()), "--label", "response")
    assert cohort.samples == list(SAMPLES)


@pytest.mark.parametrize("second_response", [DIED.to_numpy(), "", "'--"])
def test_init_merges_the_repeated_rows_of_a_patient(second_response):
    first_rows = pd.DataFrame({"project": "X", "record": SAMPLES, "response": DIED.to_numpy()})
    table = pd.concat(
        [first_rows.assign(visit=1), first_rows.assign(visit=2, response=second_response)]
    )
    assert_array_equal(draft_cohort(table, "--label", "response").y, DIED)


def test_conflicting_rows_are_rejected_unless_a_row_rule_selects_one():
    first_rows = pd.DataFrame({"patient": SAMPLES, "primary": "yes", "days": DAYS, "died": DIED})
    table = pd.concat([first_rows, first_rows, first_rows.assign(primary="no", days=1)])
    keys = {"id_column": "patient", "metadata": True, "time": "days", "event": "died"}
    assert_array_equal(load_cohort(table, keep_rows={"primary": "yes"}, **keys).y, EXPECTED_Y)
    with pytest.raises(MocatError, match="'days' has both"):
        load_cohort(table, **keys)


def test_init_drops_the_types_row_of_qiime():
    table = pd.DataFrame({"sample-id": ["#q2:types", *SAMPLES], "bmi": ["numeric", *DAYS]})
    assert_array_equal(draft_cohort(table, "--numeric", "bmi").y.ravel(), DAYS)


def test_an_empty_list_of_choices_is_not_offered():
    assert "Choose from" not in format_suggestion("response", [])


@pytest.mark.parametrize("empty_value", [np.nan, 0])
@pytest.mark.parametrize(
    "names",
    [
        ("survival_days", "followup_days"),
        ("TimeToDeath", "days_observed"),
        ("days_to_death", "last_visit"),
        ("daystodeath", "daystolastfollowup"),
    ],
)
def test_a_time_pair_is_detected_from_its_values(names, empty_value):
    event_name, censored_name = names
    columns = {
        "died": DIED,
        event_name: DAYS.where(DIED == 1, empty_value),
        censored_name: DAYS.where(DIED == 0, DAYS // 2),
    }
    with pytest.raises(MocatError, match=f"event: {event_name}, censored: {censored_name}"):
        load_cohort(columns, time=censored_name, event="died")
    Path("cohort.yaml").unlink()
    assert_array_equal(draft_cohort(columns, "--label", "died").y, EXPECTED_Y)


def test_other_columns_of_the_events_are_not_a_time_pair():
    columns = {
        "died": DIED,
        "follow_up_days": DAYS,
        "cancer_death": DIED,
        "age_at_death": (DAYS + 20000).where(DIED == 1),
        "death_hours": (DAYS * 24).where(DIED == 1),
    }
    assert_array_equal(load_cohort(columns, time="follow_up_days", event="died").y, EXPECTED_Y)


def test_frequent_zero_times_are_rejected_until_accepted():
    columns = {"days": DAYS.mask(np.arange(60) < 12, 0), "died": DIED}
    with pytest.raises(MocatError, match="is 0 for 12 of the 60 samples"):
        load_cohort(columns, time="days", event="died")
    assert len(load_cohort(columns, ["missing_code:days"], time="days", event="died").samples) == 60


def test_zero_times_in_whole_years_are_valid():
    columns = {"years": DAYS // 365, "died": DIED}
    assert len(load_cohort(columns, time="years", event="died").samples) == 60


@pytest.mark.parametrize(
    "classes", [[1, 2, -9], [1, 2, 9], [1, 2, "X"], ["High", "Low", "GX"], ["CR", "PD", "NE"]]
)
def test_an_ambiguous_class_is_rejected(classes):
    with pytest.raises(MocatError, match=f"'{classes[-1]}' could be a class"):
        load_cohort({"y": pd.Series(classes * 20, SAMPLES)}, column="y")


@pytest.mark.parametrize("classes", [[-1, 0, 1], [6, 7, 9], ["Tx", "Control"], ["X", "Y", "Z"]])
def test_ordinary_classes_are_kept(classes):
    cohort = load_cohort({"y": pd.Series(np.resize(classes, 60), SAMPLES)}, column="y")
    assert len(cohort.outcome.classes) == len(classes)


def test_plink_phenotypes_are_detected_by_the_id_column():
    table = pd.DataFrame({"IID": SAMPLES, "PHENOTYPE": [0, 1, 2] * 20})
    assert len(load_cohort(table, column="PHENOTYPE", id_column="IID").samples) == 40


def test_a_status_is_paired_with_the_time_of_its_stem():
    columns = {"bcr": DIED, "bcr_months": DAYS}
    with pytest.raises(MocatError, match="beside its time 'bcr_months'"):
        load_cohort(columns, column="bcr")
    Path("cohort.yaml").unlink()
    assert_array_equal(draft_cohort(columns, "--label", "bcr").y, EXPECTED_Y)


def test_a_status_with_an_unclear_event_is_drafted_as_survival():
    statuses = pd.Series(["0:ALIVE", "1:DEAD WITH TUMOR", "2:OTHER CAUSE"] * 20, SAMPLES)
    write_tables({"DSS_STATUS": statuses, "DSS_MONTHS": DAYS})
    run_mocat("data", "init", ".", "--label", "DSS_STATUS")
    assert yaml.safe_load(Path("cohort.yaml").read_text())["labels"]["time"] == "DSS_MONTHS"


def test_the_duration_of_a_condition_is_not_a_follow_up_time():
    columns = {"diabetes": DIED, "diabetes_years": DAYS * DIED}
    assert len(draft_cohort(columns, "--label", "diabetes").outcome.classes) == 2


@pytest.mark.parametrize(
    ("name", "event_values"), [("no_relapse", []), ("not_dead", []), ("CNSR", ["1"])]
)
def test_a_negated_event_is_rejected(name, event_values):
    event = {"column": name, "value": event_values} if event_values else name
    with pytest.raises(MocatError, match="value: 0"):
        load_cohort({"days": DAYS, name: 1 - DIED}, time="days", event=event)


def test_a_numeric_id_column_is_detected_from_the_views():
    ids = pd.Index(range(1001, 1061), name="sample")
    RNA.set_axis(ids).to_csv("rna.csv")
    table = pd.DataFrame({"row": range(60), "patnr": ids, "response": ["a", "b"] * 30})
    table.to_csv("clinical.csv", index=False)
    run_mocat("data", "init", ".", "--label", "response")
    assert open_cohort("cohort.yaml").samples == list(map(str, ids))


def test_time_series_with_one_name_get_distinct_columns():
    days = DAYS.rename("t")
    time = {"event": days.where(DIED == 1), "censored": days.where(DIED == 0)}
    assert build_label_spec({"time": time, "event": DIED}).time_columns == ["t", "t_censored_time"]


@pytest.mark.parametrize("date_format", ["%Y%m", "%Y-%m"])
def test_unsupported_date_format_is_not_reported_as_a_missing_value(date_format):
    with pytest.raises(MocatError, match="holds dates"):
        load_cohort(format_dates(date_format), time="last_contact_date", event="died")
    with pytest.raises(MocatError, match="is not supported"):
        load_cohort(format_dates(date_format), time=DATES, event="died")


def test_an_unknown_accept_name_is_rejected():
    with pytest.raises(MocatError, match="Did you mean 'leak'"):
        load_cohort({"label": DIED}, ["leek:x"])


def test_missing_times_and_missing_values_count_as_one_loss():
    load_cohort(
        {"days": DAYS.mask((DIED == 1) & (np.arange(60) < 10)), "died": DIED},
        time="days",
        event="died",
    )
    RNA.drop(SAMPLES[11:21:2]).to_csv("rna.csv")
    with pytest.raises(MocatError, match="10 of 30 patients of 'event'"):
        check_samples(open_cohort("cohort.yaml"))
    check_samples(open_cohort("cohort.yaml", accept=["missing_time"]))
