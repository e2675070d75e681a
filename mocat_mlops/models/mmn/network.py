"""The fused network's modules: the stored patients, the distances to them, and their vote."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from mocat_mlops.models.heads import Head, HeadOutput
from mocat_mlops.models.mmn.axes import fit_distance_axes
from mocat_mlops.models.teacher import Teacher
from mocat_mlops.outcomes.base import Array
from mocat_mlops.outcomes.objective import Objective
from mocat_mlops.preprocessing.modules import ROW_BATCH_SIZE
from mocat_mlops.preprocessing.neighbours import UNLINKED_DISTANCE, compute_soft_membership
from mocat_mlops.preprocessing.selection import compute_feature_scores
from mocat_mlops.preprocessing.transformer import Dataset
from mocat_mlops.settings.models import MmnSettings

# An edge's weight falls to 0 over this squared distance past the k-th neighbour, as a fraction of
# the view's median.
SOFT_MARGIN = 0.005
MAX_RADIUS = UNLINKED_DISTANCE / 2  # so that an unlinked pair is never an edge
MEDIAN_PAIRS = 4_000_000  # With more pairs of patients, the median is estimated from a sample.
MAX_CHUNK_DISTANCES = 1_000_000  # per view


class StoredView(nn.Module):
    """One view of the training patients, restricted to the features in `feature_mask`."""

    selected: Tensor  # column indices
    patients: Tensor  # [coordinates, patients]
    linkable: Tensor  # [patients]: whether each can be a neighbour in this view
    # [columns, coordinates], with zeros outside `selected`. Without it, the selected columns are
    # the coordinates.
    axes: Tensor

    def __init__(
        self, view: Tensor, present: Tensor, feature_mask: Tensor, axes: Tensor | None = None
    ) -> None:
        super().__init__()
        if axes is not None:
            self.register_buffer("axes", axes)
        # With no feature the view has no edges. One placeholder column keeps the shapes valid.
        selected = feature_mask.nonzero()[:, 0] if feature_mask.any() else torch.tensor([0])
        self.register_buffer("selected", selected)
        coordinates = [self.embed_rows(rows).float() for rows in view.split(ROW_BATCH_SIZE)]
        self.register_buffer("patients", torch.cat(coordinates).T.contiguous())
        self.register_buffer("linkable", present & feature_mask.any())

    def embed_rows(self, view: Tensor) -> Tensor:
        """Return the coordinates [rows, coordinates] between which distances are measured."""
        if hasattr(self, "axes"):
            return view.double() @ self.axes.double()
        return view.index_select(1, self.selected).double()

    def forward(self, view: Tensor, present: Tensor) -> Tensor:
        """Return squared distances [rows, patients], in float64 so that devices rank them alike."""
        rows = self.embed_rows(view)
        patients = self.patients.double()
        squared_norms = (rows * rows).sum(1, keepdim=True) + (patients * patients).sum(0)
        distances = (squared_norms - 2 * (rows @ patients)).clamp(min=0)
        return torch.where(present.unsqueeze(1) & self.linkable, distances, UNLINKED_DISTANCE)

    def iter_distance_chunks(self, view: Tensor, present: Tensor) -> Iterator[tuple[slice, Array]]:
        """Yield each chunk's rows and `forward` of them, as one matrix product for training.

        An unlinked pair's distance is at least `UNLINKED_DISTANCE`, and rounding may make a zero
        distance slightly negative.
        """
        patients = self.patients.double()
        patient_norms = torch.where(self.linkable, patients.square().sum(0), UNLINKED_DISTANCE)
        factors = torch.vstack([-2 * patients, torch.ones_like(patient_norms), patient_norms])
        chunk_size = min(max(MAX_CHUNK_DISTANCES // len(patient_norms), 16), ROW_BATCH_SIZE)
        for start in range(0, len(view), chunk_size):
            row_slice = slice(start, start + chunk_size)
            rows = self.embed_rows(view[row_slice])
            row_norms = torch.where(present[row_slice], rows.square().sum(1), UNLINKED_DISTANCE)
            extended_rows = torch.column_stack([rows, row_norms, torch.ones_like(row_norms)])
            yield row_slice, extended_rows.numpy() @ factors.numpy()

    def compute_nearest_distances(self, view: Tensor, count: int) -> Tensor:
        """Return each patient's `count` lowest squared distances to the others, ascending."""
        nearest = np.empty((len(view), count))
        for row_slice, distances in self.iter_distance_chunks(view, self.linkable):
            np.fill_diagonal(distances[:, row_slice], UNLINKED_DISTANCE)
            distances.partition(count - 1)
            nearest[row_slice] = np.sort(distances[:, :count])
        return torch.from_numpy(nearest.clip(0, UNLINKED_DISTANCE))

    def compute_median_distance(self, view: Tensor) -> Tensor:
        """Return the median positive squared distance between patients. `view` is their view."""
        (row_indices,) = self.linkable.nonzero(as_tuple=True)
        sample = row_indices[:: len(row_indices) ** 2 // MEDIAN_PAIRS + 1]
        chunks = [
            distances[(distances > 1e-9) & (distances < UNLINKED_DISTANCE / 2)]
            for _, distances in self.iter_distance_chunks(view[sample], self.linkable[sample])
        ]
        values = np.concatenate([np.empty(0), *chunks])
        middle = (len(values) - 1) // 2
        median = np.partition(values, middle)[middle] if len(values) else 1
        return torch.tensor(median, dtype=torch.float64)


class StoredPatients(nn.Module):
    """All views of the training patients, with the features whose p is at most `p_value`.

    Given a `teacher`, each view is projected onto its axes and `axis_count` principal axes.
    """

    def __init__(
        self,
        dataset: Dataset,
        objective: Objective,
        p_value: float,
        teacher: Teacher | None = None,
        axis_count: int = 0,
    ) -> None:
        super().__init__()
        masked_views = list(zip(dataset.views, dataset.present.T.bool(), strict=True))
        # A constant view never passes, as all its patients would be neighbours at distance 0.
        p_values_by_view = [
            compute_feature_scores(*dataset.select_view(index), objective)[1]
            if p_value < 1
            else torch.full(view.shape[1:], 1.0 if view.any() else torch.inf)
            for index, view in enumerate(dataset.views)
        ]
        self.any_passed = any((p_values <= p_value).any() for p_values in p_values_by_view)
        # If no feature of any view passes, fall back to each view's best feature.
        self.feature_masks = [
            p_values <= (p_value if self.any_passed else p_values.min())
            for p_values in p_values_by_view
        ]
        stored_views = []
        teacher_axes = teacher.compute_axes(dataset.views) if teacher else []
        for index, (view, has_view) in enumerate(masked_views):
            feature_mask = self.feature_masks[index]
            axes = None
            if teacher_axes:
                rows, y = dataset.select_view(index)
                axes = fit_distance_axes(
                    rows if feature_mask.all() else rows * feature_mask,
                    y,
                    objective,
                    teacher_axes[index] * feature_mask[:, None],
                    axis_count,
                )
            stored_views.append(StoredView(view, has_view, feature_mask, axes))
        self.views = cast(Sequence[StoredView], nn.ModuleList(stored_views))

    def forward(self, views: Sequence[Tensor], present: Tensor) -> Tensor:
        """Return squared distances [rows, views, patients]."""
        by_view = zip(self.views, views, (present > 0).unbind(1), strict=True)
        return torch.stack([stored(view, has_view) for stored, view, has_view in by_view], 1)


class DistanceStatistics(NamedTuple):
    """Statistics of the squared distances between the training patients."""

    nearest: Tensor  # [patients, views, k]: to the nearest other patients, ascending
    median: Tensor  # [views]: the median of the positive ones


def compute_distance_statistics(
    stored: StoredPatients, views: Sequence[Tensor], present: Tensor, k: int
) -> DistanceStatistics:
    """Return the distance statistics of `stored`, which was built from `views` and `present`."""
    pairs = list(zip(stored.views, views, strict=True))
    count = min(k, len(present))
    nearest = [stored_view.compute_nearest_distances(view, count) for stored_view, view in pairs]
    medians = [stored_view.compute_median_distance(view) for stored_view, view in pairs]
    return DistanceStatistics(torch.stack(nearest, 1), torch.stack(medians))


class NeighbourVote(nn.Module):
    """Maps squared distances [rows, views, patients] to predictions, by a weighted vote."""

    sigma2: Tensor  # [views, 1]
    log_weights: Tensor  # [views, 1]
    soft_margin: Tensor  # [views, 1]
    radius: Tensor  # [views, patients]: the squared distance to each one's k-th neighbour
    votes: Tensor  # [patients, vote columns]: the encoded targets
    prior: Tensor  # the mean of `votes`, for a row without edges

    def __init__(
        self,
        statistics: DistanceStatistics,
        votes: Tensor,
        objective: Objective,
        settings: MmnSettings,
        view_weights: Sequence[float],
    ) -> None:
        super().__init__()
        self.k = min(settings.k, len(votes))
        self.mutual = settings.symmetry == "mutual"
        self.decoder = objective.build_vote_decoder(
            votes, settings.size_correction, settings.vote_power
        )
        median = statistics.median.unsqueeze(1)
        if settings.uniform_sigma2:
            sigma2 = torch.full_like(median, settings.uniform_sigma2)
        else:
            sigma2 = settings.sigma2 * median
        self.register_buffer("sigma2", sigma2)
        self.register_buffer("log_weights", torch.tensor(view_weights).double().log().unsqueeze(1))
        self.register_buffer("soft_margin", SOFT_MARGIN * median)
        self.register_buffer("radius", statistics.nearest[:, :, self.k - 1].T)
        self.register_buffer("votes", votes)
        self.register_buffer("prior", votes.mean(0))

    def find_neighbours(self, distances: Tensor, radius: Tensor) -> tuple[Tensor, Tensor]:
        """Return the outgoing and incoming edge strengths, from 0 to 1, shaped like `distances`.

        An edge is outgoing if the patient is among the row's k nearest, and incoming if the row is
        within the patient's `radius`.
        """
        outgoing = self._compute_strengths(distances, self._compute_kth_distances(distances))
        return outgoing, self._compute_strengths(distances, radius.clamp(max=MAX_RADIUS))

    def _compute_kth_distances(self, distances: Tensor) -> Tensor:
        nearest = distances.topk(self.k, largest=False, sorted=False).values
        return nearest.amax(2, keepdim=True).clamp(max=MAX_RADIUS)

    def _compute_strengths(self, distances: Tensor, radius: Tensor) -> Tensor:
        return compute_soft_membership(distances, radius, self.soft_margin)

    def forward(self, distances: Tensor) -> Tensor:
        edge_weights, is_linked = self.compute_edge_weights(
            distances, self.radius, self.log_weights
        )
        return self.decode_votes(edge_weights.sum(1) @ self.votes, is_linked)

    def compute_edge_weights(
        self, distances: Tensor, radius: Tensor, base_log_weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return each edge's fraction of its row's vote, and a mask of the rows with an edge."""
        if self.mutual:
            outgoing, incoming = self.find_neighbours(distances, radius)
            mutual = outgoing.minimum(incoming)
            # A row without a mutual edge falls back to its k nearest patients.
            strengths = mutual + outgoing * (1 - _compute_row_maximum(mutual).unsqueeze(2))
        else:
            # The stronger of the two edges is the one with the larger radius.
            radius = self._compute_kth_distances(distances).maximum(radius.clamp(max=MAX_RADIUS))
            strengths = self._compute_strengths(distances, radius)
        # onnxruntime's Where takes three times as long as this arithmetic.
        penalties = (strengths == 0).double() * UNLINKED_DISTANCE
        log_weights = base_log_weights - distances / self.sigma2 - penalties
        # Subtracting the maximum keeps the weights exact even if every exp(-d²/σ²) underflows.
        relative = (log_weights - log_weights.amax((1, 2), keepdim=True)).clamp(min=-80).float()
        weights = strengths * relative.exp()
        totals = weights.flatten(1).sum(1, keepdim=True)
        return weights / totals.clamp(min=1e-30).unsqueeze(2), totals > 0

    def decode_votes(self, mean_votes: Tensor, is_linked: Tensor) -> Tensor:
        """Convert `mean_votes` to predictions, using `prior` where `is_linked` is False."""
        return self.decoder(torch.where(is_linked, mean_votes, self.prior))


def _compute_row_maximum(strengths: Tensor) -> Tensor:
    return strengths.flatten(1).amax(1, keepdim=True)


class MmnHead(Head):
    """A fitted fused network."""

    def __init__(self, stored: StoredPatients, vote: NeighbourVote) -> None:
        super().__init__()
        self.stored = stored
        self.vote = vote
        self.feature_masks = stored.feature_masks

    def forward(self, views: Sequence[Tensor], present: Tensor) -> HeadOutput:
        if torch.jit.is_tracing():
            return self.vote(self.stored(views, present)), None
        chunk_size = max(MAX_CHUNK_DISTANCES // len(self.vote.votes) // len(views), 1)
        chunks = zip(*(tensor.split(chunk_size) for tensor in (present, *views)), strict=True)
        predictions = [self.vote(self.stored(rows, has_view)) for has_view, *rows in chunks]
        return torch.cat(predictions), None
