"""A copy of a fitted module that shares its tensors."""

from copy import copy

from torch import nn


def copy_module[Module: nn.Module](module: Module) -> Module:
    """Return a copy whose attributes, buffers and descendants can be replaced independently.

    Its tensors must not be changed in place. `deepcopy` would copy them, and every hook table.
    """
    clone = copy(module)
    clone._buffers = dict(module._buffers)
    clone._modules = {
        name: None if child is None else copy_module(child)
        for name, child in module._modules.items()
    }
    return clone
