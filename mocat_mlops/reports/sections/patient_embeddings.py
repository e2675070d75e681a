"""The section that plots the patients in MOCAT's embedding and in the fused network."""

from collections.abc import Sequence

import numpy as np
import torch
from sklearn.decomposition import PCA

from mocat_mlops.data.core.cohort import Cohort
from mocat_mlops.data.split import Split
from mocat_mlops.models.ensemble import Ensemble
from mocat_mlops.models.mmn.network import MmnHead
from mocat_mlops.models.mocat.head import MocatHead
from mocat_mlops.preprocessing.neighbours import UNLINKED_DISTANCE, compute_anonymous_order
from mocat_mlops.reports.document.html import Figure, Section
from mocat_mlops.reports.plots import embeddings
from mocat_mlops.training.trainer import TrainedModel
from mocat_mlops.training.training_data import TrainingData

MAX_PLOTTED_PATIENTS = 400
EDGES_PER_PATIENT = 3


def _get_subsample_slice(row_count: int) -> slice:
    """Return a strided slice that selects at most `MAX_PLOTTED_PATIENTS` of `row_count` rows."""
    return slice(None, None, -(-row_count // MAX_PLOTTED_PATIENTS))


def build_embeddings_section(
    cohort: Cohort, split: Split, training_data: TrainingData, models: Sequence[TrainedModel]
) -> Section:
    figures = []
    for model in models:
        if isinstance(model.estimator, Ensemble):
            continue
        if mocat_head := model.estimator.head_.find_module(MocatHead):
            figures.append(_build_embedding_plot(cohort, split, training_data, mocat_head))
        elif mmn_head := model.estimator.head_.find_module(MmnHead):
            figures.append(_build_network_plot(training_data, mmn_head))
    text = f"Each point is a patient. A panel shows at most {MAX_PLOTTED_PATIENTS} of them."
    return Section("Patient embeddings", [text], figures=figures)


def _build_embedding_plot(
    cohort: Cohort, split: Split, training_data: TrainingData, head: MocatHead
) -> Figure:
    stratum_names, strata = np.unique(cohort.strata, return_inverse=True)
    embeddings_by_split = {}
    for title, row_mask in (
        ("Training patients", ~split.is_test),
        ("Test patients", split.is_test),
    ):
        if len(row_indices := np.flatnonzero(row_mask)):
            row_indices = row_indices[_get_subsample_slice(len(row_indices))]
            views = training_data.standardise_rows(
                cohort.values[row_indices], cohort.sites[row_indices]
            ).views
            attended = head.network(head.build_inputs(views)).attended.flatten(0, 1).T.numpy()
            padded = np.pad(attended, ((0, 0), (0, 1)))  # PCA needs at least two columns.
            embeddings_by_split[title] = padded, strata[row_indices]
    pca = PCA(2, random_state=0).fit(embeddings_by_split["Training patients"][0])
    points_by_split = {
        title: (pca.transform(embedding), labels)
        for title, (embedding, labels) in embeddings_by_split.items()
    }
    caption = (
        "The patient embedding: the first two principal components of MOCAT's fused representation."
        " The network was fitted to the training patients, so they separate more than new ones"
        " would."
    )
    return Figure(
        "embedding", caption, embeddings.plot_embedding(points_by_split, stratum_names.tolist())
    )


def _build_network_plot(training_data: TrainingData, head: MmnHead) -> Figure:
    standardised_data = training_data.standardise_rows()
    views = standardised_data.views
    presence_mask = standardised_data.present
    stratum_names, labels = np.unique(
        training_data.outcome.assign_strata(training_data.y), return_inverse=True
    )
    subsample = _get_subsample_slice(len(labels))
    row_indices = compute_anonymous_order(*views)[subsample]  # as the model stores them
    squared_distances = head.stored(
        [view[row_indices] for view in views], presence_mask[row_indices]
    )[:, :, subsample]
    log_affinities = (head.vote.log_weights - squared_distances / head.vote.sigma2).logsumexp(1)
    is_linkable = (squared_distances < UNLINKED_DISTANCE / 2).any(1).fill_diagonal_(False)
    neighbour_indices = (
        log_affinities.where(is_linkable, -torch.inf)
        .topk(min(EDGES_PER_PATIENT, len(row_indices)))
        .indices
    )
    edges = (
        torch.zeros_like(is_linkable).scatter(1, neighbour_indices, True) & is_linkable
    ).nonzero()
    caption = (
        f"The fused network of the training patients, with each one's {EDGES_PER_PATIENT} strongest"
        " links. Its features were chosen on these patients' labels, which favours clusters."
    )
    return Figure(
        "network",
        caption,
        embeddings.plot_network(edges.numpy(), labels[row_indices.numpy()], stratum_names.tolist()),
    )
