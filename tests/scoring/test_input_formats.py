"""A cohort trains and scores identically in every supported table layout."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from support import table_writers
from support.commands import MODEL_URIS, QUICK_OPTIONS, run_mocat, run_score_command

from mocat_mlops import MocatError, Model, train
from mocat_mlops.data.core.sample_matrix import concatenate_blocks
from mocat_mlops.data.loaders.cohort_loader import open_cohort
from mocat_mlops.data.loaders.model_input import read_rows

# `write_cohort` names each directory after its table writer.
SAMPLE_DIRECTORY = table_writers.write_sample_files.__name__
WIDE_DIRECTORY = table_writers.write_wide_csv.__name__


def write_cohort(views, write_table, rng, **manifest_keys):
    """Write each view with `write_table`, and return the path of the cohort's manifest."""
    name = write_table.__name__
    Path(name).mkdir()
    specs = {view: write_table(frame, f"{name}/{view}", rng) for view, frame in views.items()}
    Path(f"{name}.yaml").write_text(yaml.safe_dump({"views": specs, **manifest_keys}))
    return f"{name}.yaml"


def generate_view(seed, sample_count=12):
    rng = np.random.default_rng(seed)
    samples = [f"p{index:03}" for index in rng.choice(999, sample_count, replace=False)]
    values = rng.gamma(2, 30, (sample_count, rng.integers(5, 30))).astype(np.float32)
    values[rng.random(values.shape) < 0.1] = rng.choice([0, np.nan])
    frame = pd.DataFrame(values.astype(float), samples).add_prefix("g")
    pd.Series(np.arange(sample_count) % 2, samples, name="label").rename_axis("sample").to_csv(
        "y.csv"
    )
    return frame, rng


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 12))]
)
def test_every_layout_gives_the_same_cohort_and_is_read_without_a_manifest(seed):
    frame, rng = generate_view(seed)
    expected = open_cohort(
        write_cohort({"v": frame}, table_writers.write_wide_csv, rng, labels="y.csv")
    )
    for write_table in table_writers.FORMAT_WRITERS:
        cohort = open_cohort(write_cohort({"v": frame}, write_table, rng, labels="y.csv"))
        assert cohort.compute_digest() == expected.compute_digest(), write_table
        manifest = yaml.safe_load(Path(f"{write_table.__name__}.yaml").read_text())
        file = manifest["views"]["v"]["file"]
        input_path = {
            table_writers.write_sample_files: SAMPLE_DIRECTORY,
            table_writers.write_transcripts: f"{WIDE_DIRECTORY}/v.csv",
        }.get(write_table, file)
        rows = concatenate_blocks(read_rows(Path(input_path), cohort.schema), input_path)
        np.testing.assert_array_equal(rows.values, frame.loc[rows.samples], str(write_table))
        assert len(rows.samples) == len(frame)


def test_every_layout_gives_the_same_predictions(rows):
    rng = np.random.default_rng(0)
    rows = rows.set_index("sample")[:6]
    rows = rows.astype(np.float32).astype(float).mask(rng.random(rows.shape) < 0.02)
    views = {
        view: rows.filter(regex=f"^{view}:").rename(columns=lambda name: name.partition(":")[2])
        for view in ("rna", "meth", "mirna")
    }
    model = Model(MODEL_URIS[2], "cpu")
    expected = model.predict(rows).select_dtypes("number")
    manifest_paths = [
        write_cohort(views, write_table, rng) for write_table in table_writers.FORMAT_WRITERS
    ]
    all_predictions = [
        *map(model.predict, manifest_paths),
        model.predict(table_writers.build_mudata(views), layer="counts"),
    ]
    for predictions in all_predictions:
        pd.testing.assert_frame_equal(
            predictions.loc[rows.index, expected.columns], expected, atol=1e-6
        )


def test_per_sample_file_and_directory_are_read_without_a_manifest():
    frame, rng = generate_view(0)
    schema = open_cohort(
        write_cohort({"v": frame}, table_writers.write_sample_files, rng, labels="y.csv")
    ).schema
    sample = frame.index[1]
    for source, sample_count in (
        (f"{SAMPLE_DIRECTORY}/v/{sample}/quant.sf", 1),
        (f"{SAMPLE_DIRECTORY}/v", 12),
    ):
        (rows,) = read_rows(Path(source), schema)
        assert sample in rows.samples
        np.testing.assert_array_equal(rows.values, frame.loc[rows.samples[:sample_count]])
    assert SAMPLE_DIRECTORY not in str(schema.codings)


@pytest.mark.slow
def test_mudata_and_anndata_objects_train_and_predict():
    rng = np.random.default_rng(0)
    samples = pd.Index([f"s{index}" for index in range(60)])
    obs = pd.DataFrame({"kind": ["a", "b"] * 30, "size": rng.normal(size=60)}, samples)
    shift = 2 * (obs["kind"] == "a").to_numpy()[:, None]
    views = {n: pd.DataFrame(rng.normal(shift, size=(60, 9)), samples).add_prefix(n) for n in "uv"}
    mudata = table_writers.build_mudata({"u": views["u"], "v": views["v"][5:]}, obs)
    quick_options = {"trials": 2, "settings": {"steps": 40}, "device": "cpu", "jobs": 1}
    with pytest.raises(MocatError, match=r"no column 'kin'\. Did you mean 'kind'"):
        train(mudata, "kin", **quick_options)
    model = train(mudata, "kind", numeric=["size"], layer="counts", **quick_options).model
    expected = model.predict({"u": views["u"], "v": views["v"][5:]})
    assert (expected["prediction"] == obs["kind"]).mean() > 0.9
    table_writers.save_hdf5(mudata, "new.h5mu")
    for model_input in (mudata, "new.h5mu", dict(mudata.mod)):
        pd.testing.assert_frame_equal(model.predict(model_input).loc[samples], expected)
    pd.testing.assert_frame_equal(model.predict(mudata["u"]), model.predict({"u": views["u"]}))
    del mudata["u"].layers["counts"]
    with pytest.raises(MocatError, match="no layer 'counts'"):
        model.predict(mudata)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("directory", "label", "file", "sample_count"),
    [
        ("maf", "Overall_Survival_Status", "tcga_laml.maf.gz", 193),
        ("geo", "event indicator", "GSE19161_series_matrix.txt.gz", 61),
        ("olink", "Case_Control", "serum_npx_level.csv", 63),
    ],
)
def test_real_downloads_train_and_score(real, directory, label, file, sample_count):
    run_mocat("data", "init", real("formats") / directory, "--label", label, "-o", "m.yaml")
    run_mocat("train", "--dataset", "m.yaml", *QUICK_OPTIONS, "--jobs", "1")
    model = "registry:/mocat-ensemble/1"
    file_predictions = run_score_command(real("formats") / directory / file, model).set_index(
        "sample"
    )
    assert len(file_predictions.dropna()) > sample_count * 0.9
    assert ("risk" in file_predictions) == (directory != "olink")
    pd.testing.assert_frame_equal(
        run_score_command("m.yaml", model).set_index("sample").loc[file_predictions.index],
        file_predictions,
    )
