"""Checks on scoring input that does not match the model."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.commands import QUICK_OPTIONS, run_mocat

from mocat_mlops import MocatError, Model
from mocat_mlops.data.core.schema import Coding, Schema
from mocat_mlops.data.loaders.model_input import read_rows
from mocat_mlops.drift.dispersion import find_dispersion_factor, fit_dispersion
from mocat_mlops.drift.row_drift import DriftMonitor, DriftThresholds
from mocat_mlops.drift.value_ranges import check_value_ranges, fit_value_range

GROUPS = np.arange(200).astype(str)
DATE_GENES = ["SEPT2", "SEPT9", "MARCH1", "DEC1"]
OTHER_GENES = [f"GENE{index}" for index in range(36)]
PROTEIN_GROUPS = [f"P{index:05};Q{index:05}" for index in range(30)]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("decimals", [0, 2])
def test_stored_range_contains_every_value_and_discloses_none(seed, decimals):
    ages = np.random.default_rng(seed).normal(60, 10, 200).round(decimals).astype(np.float32)
    bounds = fit_value_range(ages, GROUPS)
    assert 0 < bounds.min_plausible < bounds.low < ages.min()
    assert ages.max() < bounds.high < bounds.max_plausible < 200
    assert fit_value_range(ages, np.full(200, "one patient")) is None


def test_only_a_placeholder_is_treated_as_missing():
    ranges = {
        "stage": fit_value_range(np.arange(200, dtype=np.float32) % 4 + 1, GROUPS),
        "psa": fit_value_range(np.geomspace(0.3, 80, 200, dtype=np.float32), GROUPS),
    }
    values = np.array([[1, 5], [0, 5], [5, 0], [4, -9]], np.float32)
    check = check_value_ranges(values, Schema({"clinical": list(ranges)}), {"clinical": ranges})
    np.testing.assert_array_equal(check.values, [[1, 5], [np.nan, 5], [5, 0], [4, np.nan]])
    assert [row_index for row_index, _, _ in check.warnings] == [1, 2, 2, 3]
    assert check.warnings[0][2] == (
        "clinical:stage is 0, outside the training range of 1 to 4, so it is treated as missing"
    )


@pytest.mark.parametrize(
    ("low", "high", "real_values", "placeholders"),
    [
        (0, 5, [9, 12, 25], [-1, 99, 999]),
        (1, 47, [77, 99, 150, 3000], [-9, 999]),
        (40, 85, [5, 18, 99, 140], [0, -1, 999]),
        (-3, 3, [-20, -9, 0, 20], [-999, 9999]),
    ],
)
def test_extreme_value_is_scored_unchanged(low, high, real_values, placeholders):
    ranges = {"x": fit_value_range(np.linspace(low, high, 200, dtype=np.float32), GROUPS)}
    values = np.array([*real_values, *placeholders], np.float32)[:, None]
    check = check_value_ranges(values, Schema({"clinical": ["x"]}), {"clinical": ranges})
    np.testing.assert_array_equal(check.values[:, 0], real_values + [np.nan] * len(placeholders))
    assert len(check.warnings) == np.count_nonzero((values < low) | (values > high))


@pytest.mark.parametrize(("factor", "expected"), [(0.45, 0.45), (1, None), (1.2, None), (2, 2)])
def test_scaled_deviations_are_detected(factor, expected):
    distances = np.random.default_rng(0).lognormal(0, 0.3, 300)
    summaries = fit_dispersion(distances[:200], (np.arange(200) % 2).astype(str), GROUPS)
    detected_factor = find_dispersion_factor(factor * distances[200:], summaries, 1)
    assert detected_factor == (expected and pytest.approx(expected, rel=0.1))
    assert find_dispersion_factor(np.full(50, 0.4), summaries, 1) is None


@pytest.mark.parametrize(
    ("transform", "factor", "is_rejected"),
    [("log", 2, True), ("log_ratio", 2, False), ("log_ratio", 100, True)],
)
def test_compositional_view_is_rejected_only_for_a_percentage_scale(transform, factor, is_rejected):
    scale = {"features": [0, 1], "logs": [0, 0], "strata": [[0, 0.1, 100]]}
    monitor = DriftMonitor("taxa", DriftThresholds(5, scale=scale), transform=transform)
    monitor.add_rows(np.ones((30, 3)), np.full(30, 2), np.ones(30, bool), np.full((30, 2), factor))
    assert bool(monitor.find_rejection_reason({})) == is_rejected


def test_a_name_stays_ambiguous_after_its_other_view_is_dropped():
    schema = Schema({"rna": ["a", "b", "c"], "cnv": ["a", "b"]})
    subset = (
        schema.select_features(np.array([0, 1, 2]))
        .select_views("rna")
        .select_features(np.array([0, 2]))
    )
    with pytest.raises(MocatError, match="Rename it 'rna:a' or 'cnv:a'"):
        subset.match_columns({0: "a", 1: "c"}, "file")
    assert subset.match_columns({0: "rna:a", 1: "c"}, "file") == {0: 0, 1: 1}
    assert subset.select_views("rna").match_columns({0: "a", 1: "c"}, "file") == {0: 0, 1: 1}


def test_protein_groups_match_by_leading_accession_and_other_names_do_not():
    schema = Schema({"protein": ["P00001;Q00001", "P00002", "P00003;Q00003", "P00004;S15"]})
    columns = ["Q00001", "P00001", "Q00009;P00002", "Q00003", "P00004;S20"]
    assert schema.match_columns(dict(enumerate(columns)), "file") == {1: 0, 2: 1, 3: 2}


def test_an_unlisted_taxon_is_zero_unless_its_descendant_is_listed():
    taxa = ["k__A|g__B", "k__A|g__B|s__C", "k__A|g__B|s__D", "k__A|g__B|s__E"]
    pd.DataFrame({"sample": ["new"], taxa[1]: 60, taxa[2]: 40}).to_csv("taxa.csv", index=False)
    schema = Schema({"taxa": taxa}, {"taxa": Coding(omits_undetected=True)})
    (block,) = read_rows(Path("taxa.csv"), schema)
    np.testing.assert_array_equal(block.values, [[np.nan, 60, 40, 0]])


def read_sparse_profile(model_features, file_features):
    pd.DataFrame(2.5, ["new"], file_features).rename_axis("sample").to_csv("profile.csv")
    schema = Schema({"assay": model_features}, {"assay": Coding(omits_undetected=True)})
    (block,) = read_rows(Path("profile.csv"), schema)
    return block.values[0]


def test_one_profile_with_few_of_the_taxa_is_read_as_in_a_merged_table():
    taxa = [f"k__B|s__S{index}" for index in range(400)]
    values = read_sparse_profile(taxa[:200], taxa[:15] + taxa[200:210])
    np.testing.assert_array_equal(values, [2.5] * 15 + [0] * 185)
    with pytest.raises(MocatError, match="meant for another model"):
        read_sparse_profile(taxa[:200], taxa[198:])


def test_renamed_features_are_missing_and_not_undetected():
    proteins = [f"P{index:05}" for index in range(40)]
    values = read_sparse_profile(proteins, proteins[:24] + [f"X{i}_HUMAN" for i in range(16)])
    np.testing.assert_array_equal(values, [2.5] * 24 + [np.nan] * 16)
    taxa = [f"p__Firmicutes|s__S{index}" for index in range(4)]
    values = read_sparse_profile(taxa, [*taxa[:2], "p__Bacillota|s__S2"])
    np.testing.assert_array_equal(values, [2.5, 2.5, np.nan, 0])


def write_protein_groups(intensities, path):
    table = intensities.T.add_prefix("LFQ intensity ")
    table.rename_axis("Protein IDs").to_csv(path, sep="\t")


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    """Return the tables of a cohort, its linear model and its panel model, by name."""
    rng = np.random.default_rng(0)
    samples = pd.Index([f"S{index}" for index in range(120)], name="sample")
    is_case = np.arange(120) % 2
    rna, cnv = (
        pd.DataFrame(rng.normal(8, 1, (120, 40)), samples, DATE_GENES + OTHER_GENES)
        for _ in range(2)
    )
    rna[DATE_GENES] += 1.5 * is_case[:, None]
    clinical = pd.DataFrame(
        {"age": rng.normal(55 + 10 * is_case, 8).round(), "stage": rng.integers(1, 5, 120)}, samples
    )
    intensities = rng.lognormal(15, 1, (120, 30)).round() * (rng.random((120, 30)) < 0.8)
    proteins = pd.DataFrame(intensities, samples, PROTEIN_GROUPS)
    tables = {"rna": rna, "cnv": cnv, "clinical": clinical}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("input_checks"))
        for name, table in tables.items():
            table.to_csv(f"{name}.csv")
        write_protein_groups(proteins, "proteins.txt")
        pd.Series(np.where(is_case, "case", "control"), samples, name="label").to_csv("labels.csv")
        Path("cohort.yaml").write_text(
            "labels: {file: labels.csv, column: label}\n"
            "views:\n  rna: rna.csv\n  cnv: cnv.csv\n  clinical: clinical.csv\n"
            "  proteins: {file: proteins.txt, id_column: Protein IDs,"
            " sample_columns: 'LFQ intensity {sample}'}\n"
        )
        options = (*QUICK_OPTIONS, "--trials", "1", "--jobs", "1")
        run_mocat("train", "--dataset", "cohort.yaml", "--name", "checks", "--panel", "4", *options)
        models = {name: Model(f"registry:/checks-{name}/prod") for name in ("linear", "panel")}
    return tables | models | {"proteins": proteins}


@pytest.mark.slow
def test_missing_features_are_rejected_by_their_model_weight(cohort):
    model = cohort["linear"]
    rna = cohort["rna"]
    renamed_rna = rna.rename(
        columns=dict(zip(DATE_GENES, ["2-Sep", "9-Sep", "1-Mar", "1-Dec"], strict=True))
    )
    with pytest.raises(MocatError, match=r"4 features with \d+% .*rna:SEPT2.*spreadsheet"):
        model.predict({"rna": renamed_rna})
    warnings = model.predict({"rna": renamed_rna}, force=True)["warnings"]
    assert warnings.str.contains("of the model's weight is imputed").all()
    warnings = model.predict({"rna": rna.drop(columns=OTHER_GENES[:22])})["warnings"]
    assert warnings.str.contains("22 missing values imputed in rna").all()


@pytest.mark.slow
def test_age_of_zero_is_reported_and_treated_as_missing(cohort):
    def predict_with_age(age):
        clinical = cohort["clinical"][:1].assign(age=age)
        return cohort["linear"].predict({"rna": cohort["rna"][:1], "clinical": clinical}).iloc[0]

    zero = predict_with_age(0)
    absent = predict_with_age(np.nan)
    assert "clinical:age is 0, outside the training range of " in zero["warnings"]
    assert "1 missing value imputed in clinical (age)" in absent["warnings"]
    assert zero["p_case"] == pytest.approx(absent["p_case"], abs=1e-6)
    assert zero["p_case"] != pytest.approx(predict_with_age(40)["p_case"], abs=1e-6)


@pytest.mark.slow
def test_panel_rejects_unprefixed_names_shared_with_another_view(cohort):
    with pytest.raises(MocatError, match="is ambiguous"):
        cohort["panel"].predict(cohort["cnv"])
    assert cohort["panel"].predict({"rna": cohort["rna"]})["p_case"].notna().all()


@pytest.mark.slow
def test_maxquant_prediction_is_independent_of_the_other_searched_samples(cohort):
    patient = cohort["proteins"][:1]
    searched_alone = patient.loc[:, patient.iloc[0] > 0]
    regrouped = searched_alone.rename(columns=lambda name: name.partition(";")[0])
    predictions = []
    for intensities in (patient, searched_alone, regrouped):
        write_protein_groups(intensities, "proteins.txt")
        predictions.append(cohort["linear"].predict("proteins.txt"))
    assert searched_alone.shape[1] < patient.shape[1]
    assert predictions[0].equals(predictions[1])
    assert predictions[0].equals(predictions[2])


@pytest.mark.slow
def test_a_file_with_shrunken_deviations_is_flagged(cohort):
    model = cohort["linear"]
    rna = cohort["rna"]
    shrunken = rna.mean() + 0.45 * (rna - rna.mean())
    assert not model.predict({"rna": rna})["warnings"].str.contains("shifted").any()
    assert model.predict({"rna": shrunken})["warnings"].str.contains("has shifted").all()
