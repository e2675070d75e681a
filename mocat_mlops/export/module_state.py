"""Serialisation of fitted torch modules as safetensors, without pickle.

One tensor holds the module tree and its plain attributes, as JSON. Loading calls no constructor,
and accepts only the classes of `STORED_TYPES` and `TORCH_LAYERS`.
"""

import json
import pkgutil
from collections.abc import Mapping
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from mocat_mlops.stored_format import STORED_TYPES, get_stored_type

TREE_KEY = "modules"
# These are stored under the attribute names that torch gives them.
TORCH_LAYERS: Mapping[str, type[nn.Module]] = {
    "torch.BatchNorm1d": nn.BatchNorm1d,
    "torch.Identity": nn.Identity,
    "torch.ModuleList": nn.ModuleList,
    "torch.Sequential": nn.Sequential,
    "torch.Softmax": nn.Softmax,
}
TORCH_LAYER_NAMES = {cls: name for name, cls in TORCH_LAYERS.items()}
TRAINING_FLAG = "training"  # an attribute of every nn.Module


def serialize_module(module: nn.Module) -> bytes:
    """Return `module` as safetensors. Raise TypeError for an undeclared class or attribute."""
    tensors: dict[str, Tensor] = {}
    tree = _encode_module(module, tensors)
    tree_bytes = json.dumps(tree, default=lambda number: number.item()).encode()
    tensors[TREE_KEY] = torch.frombuffer(bytearray(tree_bytes), dtype=torch.uint8)
    return safetensors.torch.save(tensors)


def deserialize_module(content: bytes) -> Any:
    """Return the module in `content`. Raise KeyError for a class that this release lacks."""
    tensors = safetensors.torch.load(content)
    tree = json.loads(tensors[TREE_KEY].numpy().tobytes())
    return _decode_module(tree, tensors)


def _encode_module(module: nn.Module, tensors: dict[str, Tensor]) -> dict[str, Any]:
    """Return the JSON tree of `module`, and add its tensors to `tensors`."""
    cls = type(module)

    def map_keys(entries: Mapping[str, Any]) -> dict[str, Any]:
        return {_to_key(cls, attribute): value for attribute, value in entries.items()}

    attributes = {name: value for name, value in vars(module).items() if not name.startswith("_")}
    buffers = dict(module.named_buffers(recurse=False))
    parameters = dict(module.named_parameters(recurse=False))
    children = map_keys(dict(module.named_children()))
    return {
        "class": TORCH_LAYER_NAMES.get(cls) or get_stored_type(cls).name,
        "attributes": _encode_value(map_keys(attributes), tensors),
        "tensors": _encode_value(map_keys(buffers | parameters), tensors),
        "children": {key: _encode_module(child, tensors) for key, child in children.items()},
    }


def _encode_value(value: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, Tensor):
        tensor_key = str(len(tensors))
        tensors[tensor_key] = value.detach().contiguous().clone()
        return {"tensor": tensor_key}
    if isinstance(value, dict):
        return {"items": {name: _encode_value(entry, tensors) for name, entry in value.items()}}
    if isinstance(value, list | tuple):
        return [_encode_value(entry, tensors) for entry in value]
    return value


def _decode_module(tree: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> nn.Module:
    cls = _resolve_class(tree["class"])
    module = object.__new__(cls)
    nn.Module.__init__(module)
    for key, value in _decode_value(tree["attributes"], tensors).items():
        setattr(module, _to_attribute(cls, key), value)
    for key, tensor in _decode_value(tree["tensors"], tensors).items():
        module.register_buffer(_to_attribute(cls, key), tensor)
    for key, child_tree in tree["children"].items():
        module.add_module(_to_attribute(cls, key), _decode_module(child_tree, tensors))
    return module


def _decode_value(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    if isinstance(value, list):
        return [_decode_value(entry, tensors) for entry in value]
    if not isinstance(value, dict):
        return value
    if "items" in value:
        return {name: _decode_value(entry, tensors) for name, entry in value["items"].items()}
    return tensors[value["tensor"]]


def _resolve_class(stored_name: str) -> type[nn.Module]:
    if stored_name in TORCH_LAYERS:
        return TORCH_LAYERS[stored_name]
    class_path, _ = STORED_TYPES[stored_name]
    cls = pkgutil.resolve_name(class_path)
    if not issubclass(cls, nn.Module):
        raise KeyError(stored_name)
    return cls


def _to_key(cls: type, attribute: str) -> str:
    if cls in TORCH_LAYER_NAMES or attribute == TRAINING_FLAG:
        return attribute
    return get_stored_type(cls).to_key(attribute)


def _to_attribute(cls: type, key: str) -> str:
    return key if cls in TORCH_LAYER_NAMES else get_stored_type(cls).to_attribute(key)
