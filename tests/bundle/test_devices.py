"""Device selection, with a mock GPU."""

from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
from support.commands import REPOSITORY, get_error_message, run_mocat

from mocat_mlops.bundle import session as session_module
from mocat_mlops.bundle.session import CPU_PROVIDER, CUDA_PROVIDER, INPUT_NAME, Bundle
from mocat_mlops.data.core.sample_matrix import concatenate_blocks
from mocat_mlops.data.loaders.model_input import read_rows
from mocat_mlops.errors import MocatError

BUNDLE = REPOSITORY / "tests/fixtures/format1.onnx"
INPUT_PATH = REPOSITORY / "tests/fixtures/format1.input.csv"


@pytest.fixture
def values():
    return concatenate_blocks(read_rows(INPUT_PATH, Bundle(BUNDLE).info.schema), INPUT_PATH).values


@pytest.fixture
def gpu(monkeypatch):
    """Mock a GPU that runs on the CPU, records batch sizes and adds `fault` to predictions."""
    state = SimpleNamespace(start_count=0, batch_sizes=[], fault=lambda _: 0)
    open_real_session = session_module.open_session

    def open_mock_session(content, *providers):
        session = open_real_session(content, CPU_PROVIDER)

        def run_with_fault(output_names, inputs):
            state.batch_sizes.append(len(inputs[INPUT_NAME]))
            predictions, *other_outputs = session.run(output_names, inputs)
            return [predictions + state.fault(inputs[INPUT_NAME]), *other_outputs]

        state.start_count += 1
        return SimpleNamespace(
            run=run_with_fault, get_providers=lambda: [CUDA_PROVIDER, CPU_PROVIDER]
        )

    monkeypatch.setattr(session_module, "open_session", open_mock_session)
    monkeypatch.setattr(
        onnxruntime, "get_available_providers", lambda: [CUDA_PROVIDER, CPU_PROVIDER]
    )
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
    return state


def test_a_small_job_never_starts_cuda(gpu):
    assert (
        "on cpu (the job is too small" in run_mocat("score", "--model", BUNDLE, INPUT_PATH).stderr
    )
    assert not gpu.start_count
    assert (
        "on cuda." in run_mocat("score", "--model", BUNDLE, "--device", "cuda", INPUT_PATH).stderr
    )


def test_auto_device_switches_to_cuda_at_the_value_count_threshold(gpu, values, monkeypatch):
    monkeypatch.setattr(session_module, "MIN_CUDA_VALUES", 3 * values.size)
    bundle = Bundle(BUNDLE, "auto")
    expected = Bundle(BUNDLE).compute_outputs(values)[0]
    devices = []
    for _ in range(4):
        np.testing.assert_array_equal(bundle.compute_outputs(values)[0], expected)
        devices.append(bundle.device)
    assert devices == ["cpu", "cpu", "cuda", "cuda"]
    assert (bundle.fallback_reason, gpu.start_count, gpu.batch_sizes[1:]) == (
        None,
        1,
        [len(values)] * 2,
    )


def test_gpu_batches_have_up_to_4096_rows(gpu, values):
    rows = values[np.arange(5000) % len(values)]
    predictions = Bundle(BUNDLE, "cuda").compute_outputs(rows)[0]
    assert sorted(gpu.batch_sizes[1:]) == [904, 4096]
    np.testing.assert_allclose(predictions, Bundle(BUNDLE).compute_outputs(rows)[0], atol=1e-5)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda _: 2e-4, "'probabilities' differs from the CPU's by 0.0002"),
        (lambda _: np.nan, "differs from the CPU's by nan"),
        (lambda rows: np.isnan(rows).any(1, keepdims=True), "differs from the CPU's by 1"),
        (lambda _: 1 / 0, "could not start CUDA: division by zero"),
    ],
)
def test_gpu_that_disagrees_with_the_cpu_is_not_used(gpu, values, monkeypatch, fault, message):
    monkeypatch.setattr(session_module, "MIN_CUDA_VALUES", 1)
    gpu.fault = fault
    row = np.nan_to_num(values[:1])
    auto_bundle = Bundle(BUNDLE, "auto")
    cuda_bundle = Bundle(BUNDLE, "cuda")
    for _ in range(2):
        np.testing.assert_array_equal(
            auto_bundle.compute_outputs(row)[0], Bundle(BUNDLE).compute_outputs(row)[0]
        )
        with pytest.raises(MocatError, match=message):
            cuda_bundle.compute_outputs(row)
    assert (auto_bundle.device, gpu.start_count) == ("cpu", 2)
    assert message in run_mocat("score", "--model", BUNDLE, INPUT_PATH).stderr
    assert message in get_error_message("score", "--model", BUNDLE, "--device", "cuda", INPUT_PATH)


def test_extreme_input_does_not_fail_the_gpu_consistency_check(gpu, values):
    bundle = Bundle(BUNDLE, "cuda")
    bundle.compute_outputs(np.full_like(values, 3e38))
    assert gpu.batch_sizes[-1] == len(values)
