"""MOCAT's training rows: projected, augmented, and labelled by the teacher."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mocat_mlops.models.mocat.batches import Member
from mocat_mlops.models.mocat.head import Projections
from mocat_mlops.models.teacher import Teacher
from mocat_mlops.outcomes.objective import Objective
from mocat_mlops.preprocessing.projection import fit_view_projection
from mocat_mlops.preprocessing.transformer import Dataset
from mocat_mlops.settings.models import MocatSettings

# An omics axis sums many features, so it exceeds the training noise. Clinical variables and the
# teacher's axes are multiplied by these gains so that they do too.
CLINICAL_GAIN = 8.0
TEACHER_GAIN = 20.0
MIN_DISTILLATION_ROWS = 640  # Mixed rows are added up to this count.
MAX_DONOR_FRACTION = 0.5  # of a mixed row's columns


class TrainingSet(NamedTuple):
    """The projected rows of one fit. The patients' rows come first, then the mixed rows."""

    projections: Projections
    dataset: Dataset
    teacher_outputs: Tensor  # [2, rows, outputs]
    patient_row_count: int
    teacher_axis_count: int  # Each view's projection starts with this many axes of the teacher.

    def with_teacher_weight(self, teacher_weight: float) -> TrainingSet:
        """Return this set, or `remove_teacher` of it if `teacher_weight` is 0."""
        return self if teacher_weight else self.remove_teacher()

    def remove_teacher(self) -> TrainingSet:
        """Return the patients' rows alone, with the teacher's axes set to 0."""
        rows = slice(self.patient_row_count)
        views, present, y = self.dataset
        matrices = [self.zero_teacher_axes(matrix) for matrix in self.projections.buffers()]
        return self._replace(
            projections=Projections(matrices),
            dataset=Dataset(
                [self.zero_teacher_axes(view[rows]) for view in views], present[rows], y[rows]
            ),
            teacher_outputs=self.teacher_outputs[:, rows],
        )

    def zero_teacher_axes(self, matrix: Tensor) -> Tensor:
        zeroed = matrix.clone()
        zeroed[..., : self.teacher_axis_count] = 0
        return zeroed

    def create_member(self, settings: MocatSettings) -> Member:
        ridge_outputs, sparse_outputs = self.teacher_outputs
        teacher_outputs = ridge_outputs.lerp(sparse_outputs, settings.teacher_sparsity)
        return Member(self.dataset, settings, teacher_outputs)


def build_training_set(
    dataset: Dataset,
    teacher: Teacher,
    objective: Objective,
    settings: MocatSettings,
    clinical_mask: Sequence[bool],
) -> TrainingSet:
    """Return the training set for the `weighting_power` and `components` of `settings`."""
    teacher_axes = teacher.compute_axes(dataset.views)
    teacher_axis_count = teacher_axes[0].shape[1] if settings.components else 0
    matrices = []
    for index in range(len(dataset.views)):
        is_clinical = bool(clinical_mask) and clinical_mask[index]
        power = 0.0 if is_clinical else settings.weighting_power
        view, y = dataset.select_view(index)
        matrix = fit_view_projection(view, y, objective, power, settings.components)
        if is_clinical:
            matrix *= CLINICAL_GAIN
        if teacher_axis_count:
            matrix = torch.cat([teacher_axes[index] * TEACHER_GAIN, matrix], 1)
        matrices.append(matrix)
    projections = Projections(matrices)
    augmented = _add_mixed_rows(dataset)
    return TrainingSet(
        projections,
        augmented._replace(views=projections(augmented.views)),
        teacher.compute_outputs(augmented.views),
        len(dataset.y),
        teacher_axis_count,
    )


def _add_mixed_rows(dataset: Dataset) -> Dataset:
    """Append copies of random rows, each with a random subset of its columns from a donor row."""
    row_count = len(dataset.y)
    mixed_count = MIN_DISTILLATION_ROWS - row_count
    if mixed_count <= 0:
        return dataset
    generator = torch.Generator("cpu").manual_seed(0)
    recipients, donors = torch.randint(row_count, (2, mixed_count), generator=generator)
    donor_fractions = torch.rand(mixed_count, 1, generator=generator) * MAX_DONOR_FRACTION
    views = []
    for view, has_view in zip(dataset.views, dataset.present.T, strict=True):
        thresholds = donor_fractions * (has_view[recipients] * has_view[donors])[:, None]
        is_donated = torch.rand(mixed_count, view.shape[1], generator=generator).lt_(thresholds)
        # With weights of 0 and 1 this selects exactly, and much faster than torch.where.
        mixed = view.index_select(0, recipients).lerp_(view.index_select(0, donors), is_donated)
        views.append(torch.cat([view, mixed]))
    source_rows = torch.cat([torch.arange(row_count), recipients])
    return Dataset(views, dataset.present[source_rows], dataset.y[source_rows])
