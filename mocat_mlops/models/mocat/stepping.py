"""Running optimiser steps: one call each on the CPU, and replays of one CUDA graph on a GPU."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

# Takes the learning rate, updates the parameters in place and returns the losses.
Step = Callable[[float | Tensor], Tensor]

_CUDA_LOCK = threading.Lock()


@cache
def _get_capture_stream() -> torch.cuda.Stream:
    """Return one stream for all fits, as cuBLAS allocates a workspace for each stream."""
    return torch.cuda.Stream()


@contextmanager
def reserve_device(device: str, seed: int) -> Iterator[torch.Generator]:
    """Yield a generator seeded with `seed` that no other fit uses inside the block.

    A CUDA graph advances the default CUDA generator on replay, and a process can capture one graph
    at a time. CUDA fits therefore run one after another, and restore that generator's state.
    """
    if device != "cuda":
        yield torch.Generator(device).manual_seed(seed)
        return
    with _CUDA_LOCK, torch.cuda.stream(_get_capture_stream()):
        index = torch.cuda.current_device()
        with torch.random.fork_rng([index]):
            yield torch.cuda.default_generators[index].manual_seed(seed)


def run_steps(
    step: Step, rates: Sequence[float], device: str, before_step: Callable[[int], None]
) -> list[Tensor]:
    """Return the losses of `step` at each of `rates`. Call it inside `reserve_device`."""
    step = _GraphedStep(step) if device == "cuda" else step
    history = []
    for index, rate in enumerate(rates):
        before_step(index)
        history.append(step(rate))
    return history


class _GraphedStep:
    """Replaces a step's hundreds of kernel launches with one."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self._rate = torch.zeros((), device="cuda")
        self._graph = torch.cuda.CUDAGraph()
        self._losses: Tensor | None = None

    def __call__(self, rate: float | Tensor) -> Tensor:
        self._rate.fill_(rate)
        if self._losses is not None:
            self._graph.replay()
            return self._losses.clone()
        # The first step runs eagerly, which initialises cuBLAS. Capturing executes nothing.
        first_losses = self._step(self._rate)
        stream = torch.cuda.current_stream()
        with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
            self._losses = self._step(self._rate)
        return first_losses
