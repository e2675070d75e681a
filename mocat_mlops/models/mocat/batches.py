"""Training batches for the members of a network: row sampling, noise and view dropout."""

import math
import random
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from mocat_mlops.preprocessing.transformer import Dataset
from mocat_mlops.settings.models import MocatSettings

# The number of offsets at which a slice of a random pool can start.
NOISE_POOL_SIZE = 1 << 18
MASK_POOL_SIZE = 1 << 13


class Member(NamedTuple):
    """The training rows and settings of one member of a network."""

    dataset: Dataset
    settings: MocatSettings
    teacher_outputs: Tensor  # [rows, outputs], before the link function


class Batch(NamedTuple):
    inputs: Sequence[Tensor]  # per view [members, width, rows], corrupted
    targets: Sequence[Tensor]  # per view [members, rows, width], scaled to a mean square of 1
    view_mask: Tensor  # [members, views, rows]: 1 where the view is neither missing nor dropped
    y: Tensor  # [members, rows, ...], in the form that the objective's losses take
    teacher_outputs: Tensor  # [members, outputs, rows]


class RandomSource:
    """The random numbers of one fit, which are independent of fits on other threads.

    On the CPU, noise and dropout take a slice, at a random offset, of a pool that is generated in
    advance, as new numbers would take a fifth of each step. A CUDA graph would fix the offset.
    """

    def __init__(self, generator: torch.Generator, seed: int, device: str) -> None:
        self.generator = generator
        self.device = device
        self._offset_generator = random.Random(seed)
        self._noise_pool = torch.empty(0)

    def draw_uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, device=self.device)

    def draw_normal(self, shape: Sequence[int]) -> Tensor:
        if self.device != "cpu":
            return torch.randn(shape, generator=self.generator, device=self.device)
        size = math.prod(shape)
        if len(self._noise_pool) < size + NOISE_POOL_SIZE:
            self._noise_pool = torch.randn(size + NOISE_POOL_SIZE, generator=self.generator)
        offset = self._offset_generator.randrange(NOISE_POOL_SIZE)
        return self._noise_pool[offset : offset + size].view(shape)

    def build_mask_sampler(self, rates: Tensor) -> Callable[[Sequence[int]], Tensor]:
        """Return a function that draws an inverted-dropout mask of shape [members, width, rows].

        `rates` [members, 1] has each member's dropout rate.
        """
        scales = 1 / (1 - rates)
        pool = torch.empty(len(rates), 0)

        def generate_masks(size: int) -> Tensor:
            return (self.draw_uniform(len(rates), size) >= rates) * scales

        def draw_mask(shape: Sequence[int]) -> Tensor:
            nonlocal pool
            size = math.prod(shape[1:])
            if self.device != "cpu":
                return generate_masks(size).view(shape)
            if pool.shape[1] < size + MASK_POOL_SIZE:
                pool = generate_masks(size + MASK_POOL_SIZE)
            offset = self._offset_generator.randrange(MASK_POOL_SIZE)
            return pool.as_strided(shape, (pool.shape[1], shape[2], 1), offset)

        return draw_mask


class BatchSampler:
    """Samples each member's rows with replacement, from that member's dataset."""

    def __init__(self, members: Sequence[Member], random_source: RandomSource) -> None:
        self.members = members
        self.random_source = random_source
        self.device = random_source.device
        # The rows of a repeated member are copied to the device only once.
        unique_members = {id(member): member for member in members}
        datasets = [member.dataset for member in unique_members.values()]
        index_by_id = {member_id: index for index, member_id in enumerate(unique_members)}
        self._dataset_indices = [index_by_id[id(member)] for member in members]
        teacher_outputs = [member.teacher_outputs for member in unique_members.values()]
        self.teacher_outputs = torch.cat(teacher_outputs).to(self.device)
        matrices_by_view = list(zip(*(dataset.views for dataset in datasets), strict=True))
        # Each view ends with a row of zeros, which replaces a missing or dropped row.
        self.views = [
            torch.cat([*matrices, torch.zeros_like(matrices[0][:1])]).to(self.device)
            for matrices in matrices_by_view
        ]
        self.present = torch.cat([dataset.present for dataset in datasets]).to(self.device)
        self.y = torch.cat([dataset.y for dataset in datasets]).to(self.device)
        row_counts = [len(dataset.y) for dataset in datasets]
        self.sizes = self._expand_to_members(row_counts)
        self.starts = self._expand_to_members([0, *accumulate(row_counts[:-1])])
        self.inverse_scales = []
        for matrices in matrices_by_view:
            inverse_rms = [float(x.square().mean().clamp(min=1e-6).rsqrt()) for x in matrices]
            self.inverse_scales.append(self._expand_to_members(inverse_rms)[:, None])
        self.view_dropout = self.stack_setting("view_dropout")

    def _expand_to_members(self, per_dataset: Sequence[float]) -> Tensor:
        """Return [members, 1], with the value of each member's dataset."""
        per_member = [[per_dataset[index]] for index in self._dataset_indices]
        return torch.tensor(per_member, device=self.device)

    def stack_setting(self, name: str) -> Tensor:
        """Return each member's value of the setting `name`, as [members, 1, 1]."""
        per_member = [[[float(getattr(member.settings, name))]] for member in self.members]
        return torch.tensor(per_member, device=self.device)

    def draw_batch(self, noise: Tensor) -> Batch:
        """Draw a batch, with Gaussian noise of standard deviation `noise` [members, 1, 1]."""
        batch_size = self.members[0].settings.batch_size
        fractions = self.random_source.draw_uniform(len(self.members), batch_size)
        rows = self.starts + (fractions * self.sizes).long().minimum(self.sizes - 1)
        present = functional.embedding(rows, self.present).mT
        view_mask = present * (self.random_source.draw_uniform(*present.shape) >= self.view_dropout)
        # Dropout never removes all of a row's views.
        view_mask = torch.where(view_mask.sum(1, keepdim=True) > 0, view_mask, present)
        rows_by_view = torch.where(view_mask > 0, rows.unsqueeze(1), len(self.y)).unbind(1)
        noise_by_view = (view_mask * noise).unsqueeze(3).unbind(1)
        inputs = []
        targets = []
        for view, view_rows, view_noise, inverse_scale in zip(
            self.views, rows_by_view, noise_by_view, self.inverse_scales, strict=True
        ):
            clean = functional.embedding(view_rows, view)
            normal = self.random_source.draw_normal(clean.shape)
            inputs.append(torch.addcmul(clean, normal, view_noise).mT)
            targets.append(clean.mul_(inverse_scale))
        teacher_outputs = functional.embedding(rows, self.teacher_outputs).mT
        return Batch(inputs, targets, view_mask, self.y[rows], teacher_outputs)
