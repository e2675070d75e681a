"""The sums of z-scores that the test of a shift uses."""

import numpy as np
import onnxruntime
import pytest

from mocat_mlops.bundle.session import BATCH_SIZE, SCORE_SUMS_NAME, Bundle
from mocat_mlops.data.core.sample_matrix import concatenate_blocks
from mocat_mlops.data.loaders.model_input import read_rows
from mocat_mlops.tracking.resolve import find_bundle


@pytest.mark.parametrize("has_sums_output", [True, False])
def test_score_sums_omit_imputed_values(trained, format2_project, monkeypatch, has_sums_output):
    directory = trained.directory if has_sums_output else format2_project
    monkeypatch.chdir(directory)
    path, _ = find_bundle("registry:/mocat/1" if has_sums_output else "registry:/classes/1")
    output_names = [output.name for output in onnxruntime.InferenceSession(path).get_outputs()]
    assert (SCORE_SUMS_NAME in output_names) == has_sums_output
    bundle = Bundle(path)
    input_path = directory / ("cohort/input.csv" if has_sums_output else "new/classes.input.csv")
    values = concatenate_blocks(read_rows(input_path, bundle.info.schema), input_path).values
    rows = values[np.arange(2 * BATCH_SIZE + 5) % len(values)]
    rows[np.random.default_rng(0).random(rows.shape) < 0.1] = np.nan
    (scores,) = bundle.compute_outputs(rows, ["scores"])
    score_sums = bundle.predict(rows).score_sums
    assert bundle.info.shift_references
    for view, reference in bundle.info.shift_references.items():
        is_observed = ~np.isnan(rows[:, bundle.info.schema.slices[view]])
        expected = scores[:, reference.column_slice].sum(0, where=is_observed)
        np.testing.assert_allclose(score_sums[reference.column_slice], expected, atol=1e-3)
