"""Fitting MOCAT to every fold of several trials, in as few networks as possible."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from mocat_mlops.models.base import OutOfFold
from mocat_mlops.models.folds import Folds
from mocat_mlops.models.heads import Head
from mocat_mlops.models.mocat.batches import Member
from mocat_mlops.models.mocat.head import MocatHead, Projections
from mocat_mlops.models.mocat.network import MocatNetwork
from mocat_mlops.models.mocat.training_loop import LossCurves, fit_network, get_shared_settings
from mocat_mlops.models.mocat.training_set import TrainingSet, build_training_set
from mocat_mlops.models.teacher import Teacher, fit_fold_teachers
from mocat_mlops.outcomes.objective import Objective
from mocat_mlops.preprocessing.modules import ROW_BATCH_SIZE
from mocat_mlops.preprocessing.transformer import Dataset
from mocat_mlops.settings.models import MocatSettings, MocatShape

# Above this, folds and trials are fitted sequentially, which saves memory and is no slower.
MAX_BATCH_PARAMETERS = 10_000_000


class ProjectedFold(NamedTuple):
    """A fold's training set, and its validation views after the same projections."""

    train: TrainingSet
    valid: list[Tensor]


class _FoldFit(NamedTuple):
    """One model's fit to one fold, within a network that trains a batch of fits."""

    model_index: int
    fold: ProjectedFold
    member_indices: range


class _FoldResult(NamedTuple):
    predictions: Tensor
    confidence: Tensor | None
    curves: tuple[LossCurves, range]  # the network's curves, and this fit's member indices


def count_parameters(
    shape: MocatShape, widths: Sequence[int], output_count: int, member_count: int
) -> int:
    """Count a network's parameters, excluding the decoders, which are not exported."""
    with torch.device("meta"):
        network = MocatNetwork(shape, widths, output_count, member_count)
    return sum(
        parameter.numel()
        for name, parameter in network.named_parameters()
        if ".decode." not in name
    )


def group_fits(
    fits: Sequence[Member], output_count: int, member_count: int
) -> Iterator[Sequence[int]]:
    """Yield the indices of the `fits` that can train as one network.

    Each fit takes `member_count` members of that network.
    """
    indices_by_settings = defaultdict[object, list[int]](list)
    for index, fit in enumerate(fits):
        indices_by_settings[get_shared_settings(fit.settings)].append(index)
    for indices in indices_by_settings.values():
        dataset, settings, _ = fits[indices[0]]
        widths = [view.shape[1] for view in dataset.views]
        parameter_count = count_parameters(settings, widths, output_count, member_count)
        fits_per_batch = max(MAX_BATCH_PARAMETERS // parameter_count, 1)
        yield from batched(indices, fits_per_batch, strict=False)


@dataclass(frozen=True)
class FoldFitter:
    """Fits `member_count` networks to each of `folds`, for each of several settings."""

    folds: Folds
    member_count: int
    objective: Objective
    clinical_mask: Sequence[bool]
    seed: int
    device: str
    model_name: str  # starts the keys in the cache of `folds`

    def predict_out_of_fold(self, models: Sequence[MocatSettings]) -> list[OutOfFold]:
        """Return the out-of-fold predictions of each of `models`."""
        results_by_model: list[list[_FoldResult]] = [[] for _ in models]
        link = self.objective.build_link()
        for fits, network, curves in self._fit_batches(models):
            max_rows = max(len(fit.fold.valid[0]) for fit in fits)
            inputs = []
            for matrices in zip(*(fit.fold.valid for fit in fits), strict=True):
                inputs.append(torch.stack([pad(x.T, (0, max_rows - len(x))) for x in matrices]))
            outputs, confidence = _run_network(network, inputs, self.member_count)
            for fit in fits:
                unpadded = (fit.member_indices, ..., slice(len(fit.fold.valid[0])))
                fit_confidence = None if confidence is None else confidence[unpadded].mean(0)
                predictions = link(outputs[unpadded]).mean(0).T
                results_by_model[fit.model_index].append(
                    _FoldResult(predictions, fit_confidence, (curves, fit.member_indices))
                )
        return [_merge_fold_results(fold_results, self.folds) for fold_results in results_by_model]

    def fit_heads(self, variants: Sequence[MocatSettings]) -> list[Head]:
        """Return one head for each fold, which averages the networks of `variants`."""
        parts_by_variant: list[list[tuple[Projections, MocatNetwork]]] = [[] for _ in variants]
        for fits, network, _ in self._fit_batches(variants):
            for fit in fits:
                projections = fit.fold.train.projections
                subnetwork = network.extract_members(fit.member_indices, projections.get_widths())
                parts_by_variant[fit.model_index].append((projections, subnetwork))

        def merge_variants(*parts: tuple[Projections, MocatNetwork]) -> Head:
            projections, networks = zip(*parts, strict=True)
            indices = [index for index in range(len(parts)) for _ in range(self.member_count)]
            network = MocatNetwork.from_networks(networks)
            return MocatHead(projections, indices, network, self.objective.build_link()).eval()

        return list(map(merge_variants, *parts_by_variant, strict=True))

    def _fit_batches(
        self, models: Sequence[MocatSettings]
    ) -> Iterator[tuple[list[_FoldFit], MocatNetwork, LossCurves]]:
        """Fit every fold of each model in as few networks as possible, and yield each network.

        Each model's folds are yielded in order.
        """
        folds_by_key: dict[tuple[object, ...], list[ProjectedFold]] = {}
        model_folds = []
        for model_index, settings in enumerate(models):
            key = (settings.weighting_power, settings.components, settings.teacher_weight > 0)
            if key not in folds_by_key:
                folds_by_key[key] = self._get_padded_folds(settings)
            model_folds += [(model_index, fold) for fold in folds_by_key[key]]
        specs = [fold.train.create_member(models[index]) for index, fold in model_folds]
        batches = group_fits(specs, self.objective.outcome.output_count, self.member_count)
        for batch_index, fit_indices in enumerate(batches):
            fits = []
            members = []
            for position, fit_index in enumerate(fit_indices):
                model_index, fold = model_folds[fit_index]
                member_indices = range(
                    position * self.member_count, (position + 1) * self.member_count
                )
                fits.append(_FoldFit(model_index, fold, member_indices))
                members += [specs[fit_index]] * self.member_count
            seed = self.seed + batch_index
            network, curves = fit_network(
                members,
                self.objective,
                seed,
                self.device,
                lambda *_: self.folds.cancellation_token.raise_if_cancelled(),
            )
            yield fits, network, curves

    def _get_padded_folds(self, settings: MocatSettings) -> list[ProjectedFold]:
        """Return the projected folds, zero-padded to equal widths so that they train together.

        The widths can differ because each fold's preprocessing selects its own features.
        """
        key = (self.model_name, settings.weighting_power, settings.components)
        teachers = fit_fold_teachers(self.folds, self.objective, self.clinical_mask)
        projected = self.folds.map_folds_cached(
            key, partial(self._project_fold, settings), teachers
        )
        if not settings.teacher_weight:
            projected = [
                ProjectedFold(train.remove_teacher(), list(map(train.zero_teacher_axes, valid)))
                for train, valid in projected
            ]
        widths = np.max([train.projections.get_widths() for train, _ in projected], axis=0).tolist()

        def pad_views(views: Sequence[Tensor]) -> list[Tensor]:
            pairs = zip(views, widths, strict=True)
            return [
                view if view.shape[1] == width else pad(view, (0, width - view.shape[1]))
                for view, width in pairs
            ]

        padded_folds = []
        for train, valid in projected:
            dataset = train.dataset._replace(views=pad_views(train.dataset.views))
            padded_folds.append(ProjectedFold(train._replace(dataset=dataset), pad_views(valid)))
        return padded_folds

    def _project_fold(
        self, settings: MocatSettings, train: Dataset, valid: Dataset, teacher: Teacher
    ) -> ProjectedFold:
        training_set = build_training_set(
            train, teacher, self.objective, settings, self.clinical_mask
        )
        return ProjectedFold(training_set, training_set.projections(valid.views))


def _run_network(
    network: MocatNetwork, inputs: Sequence[Tensor], members_per_fit: int
) -> tuple[Tensor, Tensor | None]:
    """Return the outputs [members, outputs, rows] and ConfNet's confidence [members, rows].

    Each view of `inputs` is [fits, width, rows], and a fit's members are consecutive.
    """
    outputs = []
    confidence = []
    for batch in zip(*(view.split(ROW_BATCH_SIZE, 2) for view in inputs), strict=True):
        activations = network([view.repeat_interleave(members_per_fit, 0) for view in batch])
        outputs.append(activations.outputs)
        if network.confnet is not None:
            confidence.append(network.predict_confidence(activations.attended))
    return torch.cat(outputs, 2), torch.cat(confidence, 1) if confidence else None


def _merge_fold_results(fold_results: Sequence[_FoldResult], folds: Folds) -> OutOfFold:
    predictions, confidence, curves = zip(*fold_results, strict=True)
    return OutOfFold(
        folds.merge_results(predictions),
        None if confidence[0] is None else folds.merge_results(confidence),
        loss_curves=average_curves(curves),
    )


def average_curves(selections: Sequence[tuple[LossCurves, range]]) -> dict[str, list[float]]:
    """Average each loss term over `selections`: pairs of a network's curves and member indices."""
    return {
        term: torch.cat([curves[term][indices] for curves, indices in selections]).mean(0).tolist()
        for term in selections[0][0]
    }
