"""Conversion of fitted models to ONNX graphs.

Models that share their preprocessing and their members are traced together, once. Each model's
subgraph is then extracted from the combined graph.
"""

import io
import warnings
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

import onnx
import onnxruntime
import torch
from torch import Tensor, nn

from mocat_mlops.bundle.graph import CPU_PROVIDER
from mocat_mlops.bundle.session import INPUT_NAME, SCORE_SUMS_NAME
from mocat_mlops.models.heads import CompositeHead, HeadOutput, InferenceModule, get_diagnostics

# Later opsets change ReduceMax and Equal, which onnxruntime may then lack on CUDA.
OPSET = 18
# A larger constant is not folded, because that would duplicate the stored patients in float64.
MAX_FOLDED_BYTES = 1 << 16


class _CombinedModels(nn.Module):
    """Returns the outputs of several models, evaluating each shared module once."""

    def __init__(self, models: Sequence[InferenceModule]) -> None:
        super().__init__()
        (self.preprocessing,) = {model.preprocessing for model in models}
        self.heads = nn.ModuleList(model.head for model in models)

    def forward(self, inputs: Tensor) -> tuple[Tensor | None, ...]:
        preprocessed = self.preprocessing(inputs)
        output_by_head: dict[nn.Module, HeadOutput] = {}

        def evaluate_head(head: nn.Module) -> HeadOutput:
            if head not in output_by_head:
                if isinstance(head, CompositeHead):
                    child_outputs = [evaluate_head(child) for child in head.heads]
                    output_by_head[head] = head.combine_outputs(child_outputs)
                else:
                    output_by_head[head] = head(preprocessed.views, preprocessed.present)
            return output_by_head[head]

        head_outputs = chain.from_iterable(map(evaluate_head, self.heads))
        score_sums = self._sum_observed_scores(inputs, preprocessed.views)
        return *head_outputs, *get_diagnostics(preprocessed), score_sums

    def _sum_observed_scores(self, inputs: Tensor, views: Sequence[Tensor]) -> Tensor:
        """Return each standardised column's sum over the rows in which it is not imputed."""
        raw_views = inputs.split(self.preprocessing.input_sizes, dim=1)
        sums = []
        for view, raw, scores in zip(self.preprocessing.views, raw_views, views, strict=True):
            # onnxruntime merges these nodes with the identical ones of the preprocessing.
            observed = 1 - raw.isnan().float()
            if view.has_categories:
                observed = observed.index_select(1, view.source)
            sums.append((scores * observed).sum(0))
        return torch.cat(sums)


def trace_models(
    models: Sequence[InferenceModule], output_names: Sequence[str], scratch_directory: Path
) -> Iterator[onnx.ModelProto]:
    """Yield an ONNX graph for each of `models`, with only the nodes that its outputs need.

    A temporary file with patient data is written to `scratch_directory`, so it must be private.
    """
    head_names = output_names[:2]
    diagnostic_names = [*output_names[2:], SCORE_SUMS_NAME]
    # For each model, a map from its output names in the combined graph to their final names.
    name_maps = [{f"{name}{index}": name for name in head_names} for index in range(len(models))]
    combined_names = [*chain.from_iterable(name_maps), *diagnostic_names]
    buffer = io.BytesIO()
    # The TorchScript exporter is deprecated, but takes half a second where its successor takes ten.
    # It warns of each size that it makes constant. `check_bundle` fails if one is the row count.
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            _CombinedModels(models).eval(),
            (torch.zeros(3, len(models[0].preprocessing.inputs)),),
            buffer,  # type: ignore[arg-type]
            input_names=[INPUT_NAME],
            output_names=combined_names,
            dynamic_axes={name: {0: "rows"} for name in (INPUT_NAME, *combined_names[:-1])},
            opset_version=OPSET,
            do_constant_folding=False,
            dynamo=False,
        )
    combined_proto = _optimise_graph(buffer.getvalue(), scratch_directory / "traced")
    extractor = onnx.utils.Extractor(combined_proto)
    for name_map in name_maps:
        proto = extractor.extract_model([INPUT_NAME], [*name_map, *diagnostic_names])
        graph = proto.graph
        for node in graph.node:
            node.input[:] = [name_map.get(name, name) for name in node.input]
            node.output[:] = [name_map.get(name, name) for name in node.output]
        for value_info in (*graph.output, *graph.value_info):
            value_info.name = name_map.get(value_info.name, value_info.name)
        yield proto


def _optimise_graph(content: bytes, path: Path) -> onnx.ModelProto:
    """Apply the optimisations that use only standard operators, so that scoring can skip them."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.add_session_config_entry(
        "optimization.constant_folding_max_output_size_in_bytes", str(MAX_FOLDED_BYTES)
    )
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(content, options, [CPU_PROVIDER])
    proto = onnx.load(path)
    path.unlink()
    del proto.opset_import[:]  # onnxruntime lists every domain that it supports.
    proto.opset_import.add(version=OPSET)
    return proto
