"""Folds that also predict each validation row with other patients' omics, without refitting."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mocat_mlops.models.folds import Folds
from mocat_mlops.preprocessing.modules import PreprocessingModule
from mocat_mlops.preprocessing.transformer import Dataset, Views

DrawDonors = Callable[[int], NDArray[np.intp]]  # from a row count to [donors, rows] indices


def replace_omics(rows: Views, is_clinical: Sequence[bool], donors: NDArray[np.intp]) -> Views:
    """Return a copy of `rows` for each row of `donors`, which indexes the source of its omics."""
    donor_indices = torch.from_numpy(donors).flatten()
    patient_indices = torch.arange(len(rows)).repeat(len(donors))
    sources = [patient_indices if clinical else donor_indices for clinical in is_clinical]
    views = [view[indices] for view, indices in zip(rows.views, sources, strict=True)]
    present = [column[indices] for column, indices in zip(rows.present.T, sources, strict=True)]
    return Views(views, torch.stack(present, 1))


class PermutedOmicsFolds(Folds):
    """Folds whose `merge_results` returns the real rows, then the means over their donors.

    A donor is a validation row of the same fold, so no model has been fitted to its omics.
    """

    def __init__(self, source: Folds, is_clinical: Sequence[bool], draw_donors: DrawDonors) -> None:
        super().__init__(
            source.preprocessor,
            source.rows,
            source.y,
            source.folds,
            source.cancellation_token,
            source.sites,
        )
        self.source = source
        self.is_clinical = is_clinical
        self.draw_donors = draw_donors

    def __reduce__(self) -> tuple[Any, ...]:
        return PermutedOmicsFolds, (self.source, self.is_clinical, self.draw_donors)

    def get_source(self) -> Folds:
        return self.source

    @property
    def preprocessing(self) -> list[PreprocessingModule]:
        return self.source.preprocessing

    def load_datasets(self, fold_index: int) -> tuple[Dataset, Dataset]:
        train, valid = self.source.load_datasets(fold_index)
        return train, self._append_permuted(valid)

    def _append_permuted(self, valid: Dataset) -> Dataset:
        donors = self.draw_donors(len(valid.y))
        permuted = replace_omics(Views(valid.views, valid.present), self.is_clinical, donors)
        return Dataset(
            [torch.cat(pair) for pair in zip(valid.views, permuted.views, strict=True)],
            torch.cat([valid.present, permuted.present]),
            torch.cat([valid.y] * (1 + len(donors))),
        )

    def merge_results(self, per_fold: Sequence[Tensor]) -> NDArray[np.float32]:
        copies = [
            results.unflatten(0, (-1, len(fold.valid)))
            for results, fold in zip(per_fold, self.folds, strict=True)
        ]
        real = self.source.merge_results([fold_copies[0] for fold_copies in copies])
        permuted = self.source.merge_results([fold_copies[1:].mean(0) for fold_copies in copies])
        return np.concatenate([real, permuted])
