"""Writing of a bundle, and verification of its outputs against the torch model."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from mocat_mlops.bundle import checksum
from mocat_mlops.bundle.metadata import GRADIENTS_KEY, METADATA_KEY, RANGES_KEY, BundleInfo
from mocat_mlops.bundle.parity import DEVICE_TOLERANCE, build_parity_rows, find_output_mismatch
from mocat_mlops.bundle.session import Bundle
from mocat_mlops.drift.value_ranges import fit_feature_ranges
from mocat_mlops.errors import MocatError
from mocat_mlops.export import module_state
from mocat_mlops.models.heads import InferenceModule

BATCH_TOLERANCE = 1e-5
CHECKED_ROW_COUNT = 200


def export_bundle(
    proto: onnx.ModelProto,
    model: InferenceModule,
    info: BundleInfo,
    rows: NDArray[np.float32],
    path: Path,
    mean_gradients: Mapping[str, Any],
) -> None:
    """Write `proto` to `path`. Raise MocatError unless it scores `rows` as `model` does."""
    metadata = {
        METADATA_KEY: info.to_json(),
        GRADIENTS_KEY: json.dumps(mean_gradients),
        RANGES_KEY: json.dumps(fit_feature_ranges(rows), separators=(",", ":")),
        checksum.CHECKSUM_KEY: checksum.PLACEHOLDER_DIGEST,
    }
    onnx.helper.set_model_props(proto, metadata)
    # The torch module is stored in `training_info`, which onnxruntime ignores.
    module_tensor = onnx.numpy_helper.from_array(
        np.frombuffer(module_state.serialize_module(model), np.uint8), "safetensors"
    )
    proto.training_info.add().initialization.initializer.append(module_tensor)
    path.write_bytes(checksum.add_checksum(proto.SerializeToString()))
    check_bundle(model, Bundle(path), build_parity_rows(rows, info.schema, CHECKED_ROW_COUNT))


def check_bundle(model: InferenceModule, bundle: Bundle, rows: NDArray[np.float32]) -> None:
    """Raise MocatError if the bundle's outputs depend on the batch, or differ from `model`'s."""
    row_sample = slice(None, None, len(rows) // 16 + 1)
    outputs = bundle.compute_outputs(rows)
    outputs_by_row = [bundle.compute_outputs(row[None]) for row in rows[row_sample]]
    unbatched_outputs = [np.concatenate(arrays) for arrays in zip(*outputs_by_row, strict=True)]
    batched_outputs = [output[row_sample] for output in outputs]
    _check_outputs(
        bundle.info,
        batched_outputs,
        unbatched_outputs,
        BATCH_TOLERANCE,
        "when a row is scored alone",
    )
    _check_outputs(
        bundle.info,
        outputs,
        model.compute_outputs(rows),
        DEVICE_TOLERANCE,
        "from the fitted model's",
    )


def _check_outputs(
    info: BundleInfo,
    actual: Sequence[NDArray[Any]],
    expected: Sequence[NDArray[Any]],
    tolerance: float,
    comparison: str,
) -> None:
    if mismatch := find_output_mismatch(
        info.output_names, info.outcome.output_scales, actual, expected, tolerance
    ):
        name, error = mismatch
        raise MocatError(
            f"The exported model's {name} differ {comparison}, by {error:.2g}, so nothing was"
            " registered. This is a fault in mocat_mlops or its libraries, not in the cohort."
            " If the versions in constraints.txt give it too, please report it."
        )
