"""CUDA compatibility checks that run without a GPU."""

from pathlib import Path

import onnx
import pytest
import torch
from support.mixed_cohort import create_mixed_cohort
from support.model_fitting import bind_estimator, make_trainer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mocat_mlops.export.metadata_builder import BundleMetadataBuilder
from mocat_mlops.export.onnx_tracing import trace_models
from mocat_mlops.jobs.common.overrides import build_search_spaces
from mocat_mlops.models.mocat.classifier import MocatClassifier
from mocat_mlops.models.registry import list_ensemble_members
from mocat_mlops.training.resources import choose_device

# By the opset in which each operator last changed. From the CUDA table of onnxruntime's
# docs/OperatorKernels.md at commit 008eeb96, which is older than the lowest version allowed.
CUDA_KERNELS_BY_OPSET = {
    1: "Not",
    6: "Elu",
    7: "And Or Xor",
    9: "ConstantOfShape",
    11: "Range OuterSplit TopK",
    12: "Einsum",
    13: "Abs ArgMax ArgMin Cast Ceil Clip Concat Equal Erf Exp Expand Flatten Floor Gather"
    " GatherElements GatherND Gemm Greater IsNaN Less Log LogSoftmax MatMul Max Min Neg"
    " Reciprocal ReduceSum Sigmoid Sign Slice Softmax Sqrt Squeeze Tanh Tile Transpose Unsqueeze",
    14: "Add CumSum Div Mul Relu Reshape Sub",
    15: "BatchNormalization Pow Shape",
    16: "GreaterOrEqual Identity LessOrEqual Where",
    18: "ReduceL2 ReduceMax ReduceMean ReduceMin ScatterElements ScatterND Split",
}


def find_operators_without_kernel(models):
    """Return the (name, opset) of each operator of `models` that has no CUDA kernel.

    Such an operator silently runs on the CPU, with a copy in each direction.
    """
    used_operators = set()
    for model in models:
        (opset,) = model.opset_import
        schemas = (onnx.defs.get_schema(node.op_type, opset.version) for node in model.graph.node)
        used_operators |= {(schema.name, schema.since_version) for schema in schemas}
    assert len(used_operators) > 20
    return used_operators - {
        (name, since) for since, names in CUDA_KERNELS_BY_OPSET.items() for name in names.split()
    }


def test_every_operator_has_a_kernel_in_the_lowest_onnxruntime(trained):
    assert not find_operators_without_kernel(map(onnx.load, trained.directory.rglob("*.onnx")))


@pytest.mark.slow
def test_every_operator_of_the_mixed_cohort_has_a_kernel():
    model_trainer = make_trainer(
        create_mixed_cohort(), trials=1, settings=("steps=10", "members=1")
    )
    ensemble = model_trainer.train_all(
        [model() for model in list_ensemble_members(has_clinical=True)]
    )[-1]
    metadata_builder = BundleMetadataBuilder(model_trainer.data)
    graph = metadata_builder.build_inference_module(ensemble)
    assert not find_operators_without_kernel(
        trace_models([graph], metadata_builder.build_info(ensemble, "", {}).output_names, Path())
    )


class SingleDeviceMode(TorchDispatchMode):
    """Rejects operations that mix devices, as CUDA does. The `meta` device allows some."""

    def __init__(self):
        super().__init__()
        self.meta_operation_count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        tensors = [
            tensor
            for tensor in tree_leaves((args, kwargs))
            if torch.is_tensor(tensor) and tensor.dim()
        ]
        devices = {tensor.device.type for tensor in tensors}
        assert len(devices) <= 1, operator
        self.meta_operation_count += "meta" in devices
        return operator(*args, **kwargs or {})


@pytest.mark.slow
def test_training_keeps_each_operation_on_one_device(monkeypatch):
    data = make_trainer(create_mixed_cohort()).data
    generator = torch.Generator
    # `meta` has no random generator, and no values to copy to the CPU.
    monkeypatch.setattr(torch, "Generator", lambda _: generator())
    monkeypatch.setattr(
        torch.Tensor, "cpu", lambda tensor: torch.ones(tensor.shape, dtype=tensor.dtype)
    )
    model = bind_estimator(MocatClassifier, data, steps=10, device="meta")
    views = data.standardise_rows()
    with SingleDeviceMode() as dispatch_mode:
        model.fit(views, data.y)
    assert dispatch_mode.meta_operation_count > 1000
    assert model.predict_outputs(views).shape == (60, data.outcome.output_count)


def test_auto_device_selects_cuda_only_for_a_large_job(demo, monkeypatch):
    monkeypatch.setattr(torch, "ones", lambda size, device: torch.zeros(size))
    small, paper = (build_search_spaces(demo, preset)["mocat"] for preset in ("small", "paper"))
    jobs = [("auto", small, 32), ("auto", small, 256), ("auto", paper, 32), ("cuda", small, 1)]
    assert [choose_device(*job) for job in jobs] == ["cpu", "cuda", "cuda", "cuda"]
