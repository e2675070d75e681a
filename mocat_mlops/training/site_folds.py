"""Cross-validation folds that hold out whole sites, and the checks that such folds are usable."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.model_selection import LeaveOneGroupOut

from mocat_mlops.data.core.cohort import Cohort
from mocat_mlops.errors import format_count, format_list
from mocat_mlops.models.folds import Fold
from mocat_mlops.outcomes.base import Groups

MIN_REMAINING_PATIENTS = 5  # outside the two largest sites
MAX_UNASSIGNED_FRACTION = 0.2  # of samples with no site, or whose group is mostly at another site
MIN_TRAINING_FRACTION = 0.2  # of all samples, and of each class, in every fold

Mask = NDArray[np.bool_]


class UnsuitableSitesError(Exception):
    """The folds cannot hold out whole sites. The message gives the reason."""


def assign_primary_sites(sites: Groups, groups: Groups) -> Groups:
    """Return the site with which each row is held out: the most frequent site of its group.

    Groups without a site get the empty string, which acts as one more site.
    """
    site_counts_by_group = defaultdict[str, Counter[str]](Counter)
    for site, group in zip(sites.tolist(), groups.tolist(), strict=True):
        site_counts_by_group[group][site] += bool(site)
    primary_sites = np.array(
        [site_counts_by_group[group].most_common(1)[0][0] for group in groups.tolist()]
    )
    missing_fraction = np.mean(primary_sites == "")
    if missing_fraction > MAX_UNASSIGNED_FRACTION:
        raise UnsuitableSitesError(f"{missing_fraction:.0%} of the training samples have no site")
    if np.mean((primary_sites != sites) & (sites != "")) > MAX_UNASSIGNED_FRACTION:
        raise UnsuitableSitesError("many patients have samples at more than one site")
    site_group_pairs = set(zip(primary_sites, groups, strict=True))
    patient_counts = Counter(site for site, _ in site_group_pairs if site)
    remaining_count = sum(sorted(patient_counts.values())[:-2])
    if remaining_count < MIN_REMAINING_PATIENTS:
        if remaining_count:
            actual = f"{format_count(remaining_count, 'patient')} outside the two largest sites"
        else:
            actual = format_count(len(patient_counts), "site")
        raise UnsuitableSitesError(f"that takes three, and training has only {actual}")
    return primary_sites


def make_leave_one_site_out_folds(sites: Groups) -> list[Fold]:
    splits = LeaveOneGroupOut().split(sites, groups=sites)
    return [Fold(torch.from_numpy(train), torch.from_numpy(valid)) for train, valid in splits]


def check_folds(folds: Sequence[Fold], required_masks: Mapping[str, Mask], sites: Groups) -> None:
    """Raise UnsuitedSitesError if a fold holds out too many rows of one of `required_masks`."""
    for description, row_mask in required_masks.items():
        for _, valid in folds:
            held_out_mask = row_mask[valid.numpy()]
            if held_out_mask.sum() > (1 - MIN_TRAINING_FRACTION) * row_mask.sum():
                held_out_sites = sorted(set(sites[valid.numpy()][held_out_mask].tolist()))
                site_names = format_list((site or "no known site" for site in held_out_sites), 3)
                raise UnsuitableSitesError(
                    f"{held_out_mask.sum()} of the {row_mask.sum()} {description} are from"
                    f" {site_names}"
                )


def build_required_masks(cohort: Cohort, is_training: Mask) -> dict[str, Mask]:
    """Return a mask of the training rows with each outcome, class and view, by description."""
    y = cohort.y[is_training]
    masks = {"training samples": np.ones(len(y), bool)}
    for component in cohort.outcome.components:
        has_label, observed_y = component.select_labelled_rows(y)
        masks[f"samples with '{component.outcome.label_columns[0]}'"] = has_label
        for stratum in component.outcome.required_strata:
            stratum_mask = has_label.copy()
            stratum_mask[has_label] = component.outcome.assign_strata(observed_y) == stratum
            masks[f"samples of '{stratum}'"] = stratum_mask
    for view, has_view in zip(
        cohort.schema.views, cohort.compute_view_mask()[is_training].T, strict=True
    ):
        masks[f"samples with view '{view}'"] = has_view
    return masks
