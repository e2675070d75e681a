"""Loading a cohort from a directory, and splitting it into training and test rows."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support.commands import get_error_message, read_csv_table, run_mocat

from mocat_mlops.data.loaders.cohort_loader import open_cohort
from mocat_mlops.data.split import choose_split, create_holdout_split
from mocat_mlops.errors import MocatError
from mocat_mlops.outcomes.classification.outcome import Classification
from mocat_mlops.training.training_data import TrainingData


@pytest.fixture
def cohort_directory():
    run_mocat("data", "export", "demo", "cohort")
    return Path("cohort")


def test_exported_cohort_has_the_same_digest_in_any_row_order(cohort_directory, demo):
    for seed, path in enumerate(cohort_directory.iterdir()):
        header, *rows = path.read_text().splitlines()
        path.write_text("\n".join([header, *np.random.default_rng(seed).permutation(rows)]))
    cohort = open_cohort("cohort")
    assert cohort.compute_digest() == demo.compute_digest()
    assert cohort.predefined_split == demo.predefined_split
    test_samples = {
        sample for sample, split_name in demo.predefined_split.items() if split_name == "test"
    }
    assert set(read_csv_table(cohort_directory / "input.csv")["sample"]) == test_samples


def test_export_rejects_a_non_empty_directory(cohort_directory):
    assert "not empty" in get_error_message("data", "export", "demo", cohort_directory)


def test_unmatched_samples_are_counted(cohort_directory):
    read_csv_table(cohort_directory / "rna.csv").iloc[3:].to_csv(
        cohort_directory / "rna.csv", index=False
    )
    labels = read_csv_table(cohort_directory / "labels.csv")
    labels.loc[[10, 11], "label"] = "NA"
    labels.loc[len(labels)] = ["stranger", "case", "train"]
    labels.to_csv(cohort_directory / "labels.csv", index=False)
    cohort = open_cohort("cohort")
    assert len(cohort.samples) == 198
    assert np.isnan(cohort.values[:3, cohort.schema.slices["rna"]]).all()
    notes = " ".join(cohort.notes)
    for expected in ("such as NA: 2", "in any view: 1 (stranger)", "without view 'rna': 3"):
        assert expected in notes


def test_view_with_no_matching_sample_id_is_rejected(cohort_directory):
    (cohort_directory / "snp.csv").write_text("sample,rs1\nsomeone,1\n")
    with pytest.raises(MocatError, match=r"view 'snp'.*someone"):
        open_cohort("cohort")


@pytest.mark.parametrize("column", ["label", "Unnamed: 0"])
def test_label_or_row_number_column_in_a_view_is_rejected(cohort_directory, column):
    (cohort_directory / "old.csv").write_text(f"sample,{column}\nsynthetic-00001,1\n")
    with pytest.raises(MocatError, match=r"leak the label.*move this one out"):
        open_cohort("cohort")


@pytest.mark.parametrize("spellings", [("Tumor", "tumor"), ("1", "1.0")])
def test_two_spellings_of_a_class_are_rejected(cohort_directory, spellings):
    read_csv_table(cohort_directory / "labels.csv").assign(label=spellings * 100).to_csv(
        cohort_directory / "labels.csv", index=False
    )
    with pytest.raises(MocatError, match="look like one class"):
        open_cohort("cohort")


def test_unsupported_files_are_listed(cohort_directory):
    (cohort_directory / "snp.rds").touch()
    assert "genotypes: snp.rds" in get_error_message(
        "train", "--dataset", cohort_directory, "--holdout", "0.001"
    )


def test_duplicate_feature_is_rejected(cohort_directory):
    (cohort_directory / "snp.csv").write_text("sample,rs1,rs1\nsynthetic-00001,1,2\n")
    with pytest.raises(MocatError, match="duplicate feature rs1"):
        open_cohort("cohort")


def test_mogonet_layout_keeps_its_first_row_and_its_split():
    files = {
        "1_tr": "1,2\n3,4\n",
        "1_te": "5,\n",
        "1_featname": "g\ng\n",
        "labels_tr": "0.0e+00\n1.0e+00\n",
        "labels_te": "1\n",
    }
    for name, text in files.items():
        Path(f"{name}.csv").write_text(text)
    cohort = open_cohort(".")
    assert cohort.schema.columns == ["view1:g", "view1:g.1"]
    np.testing.assert_array_equal(cohort.values, [[5, np.nan], [1, 2], [3, 4]])
    assert cohort.labels.tolist() == ["1", "0", "1"]
    assert choose_split(cohort, seed=0).is_test.tolist() == [True, False, False]
    Path("2_te.csv").write_text("1\n")
    with pytest.raises(MocatError, match="2_featname"):
        open_cohort(".")
    Path("labels_tr.csv").write_text("0\n")
    with pytest.raises(MocatError, match="2 rows of 2 values, but there are 1 labels"):
        open_cohort(".")


def test_holdout_is_stratified_and_seeded(demo):
    split = create_holdout_split(demo, 0.2, seed=1)
    assert np.unique(demo.labels[split.is_test], return_counts=True)[1].tolist() == [20, 20]
    assert split.compute_digest() == create_holdout_split(demo, 0.2, seed=1).compute_digest()
    assert split.compute_digest() != create_holdout_split(demo, 0.2, seed=2).compute_digest()


@pytest.mark.parametrize("seed", range(3))
def test_no_group_is_divided_across_a_split_or_fold(demo, seed):
    cohort = replace(demo, groups=np.random.default_rng(seed).integers(0, 60, 200).astype(str))
    is_test = create_holdout_split(cohort, 0.3, seed).is_test
    assert is_test.any()
    assert not set(cohort.groups[is_test]) & set(cohort.groups[~is_test])
    groups = cohort.groups[~is_test]
    for train, validation in TrainingData(cohort, is_test, seed).tuning_folds.folds:
        assert not set(groups[train]) & set(groups[validation])
    with pytest.raises(MocatError, match="both train and test"):
        choose_split(cohort, seed)


def test_split_file_is_matched_by_sample_id(demo):
    lines = [
        f"{sample_id},{'Test' if sample_id.endswith('7') else 'train'}"
        for sample_id in reversed(demo.samples)
    ]
    Path("s.csv").write_text("\n".join(["sample,mine", *lines]))
    split = choose_split(demo, 0, file=(Path("s.csv"), "mine"))
    assert split.is_test.tolist() == [sample.endswith("7") for sample in demo.samples]
    with pytest.raises(MocatError, match="Did you mean 'mine'"):
        choose_split(demo, 0, file=(Path("s.csv"), "mien"))
    Path("s.csv").write_text("\n".join(["sample,mine", *lines[1:]]))
    with pytest.raises(MocatError, match="synthetic-00199"):
        choose_split(demo, 0, file=(Path("s.csv"), "mine"))


@pytest.mark.parametrize(
    ("classes", "requested_positive", "positive"),
    [(("G2", "G3"), None, "G3"), (("AD", "NC"), None, "AD"), (("G2", "G3"), "G2", "G2")],
)
def test_positive_class_is_inferred_unless_requested(classes, requested_positive, positive):
    assert (
        Classification.from_labels(classes).with_positive_class(requested_positive).positive
        == positive
    )
