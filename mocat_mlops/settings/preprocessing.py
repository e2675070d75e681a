"""The preprocessing settings of one view."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mocat_mlops.settings.base import Settings, define_setting

TRANSFORM_DESCRIPTIONS = {
    "none": "used as it is, with no transform",
    "log": "log2(x + {offset:g})",
    "counts": "counts, scaled by each sample's depth, then log2(x + 1)",
    "intensity": "intensities, as log2(x), with 0 for not detected",
    "log_ratio": "proportions, as log2(x + {offset:g}) less its mean over the abundant features",
    "m_value": "betas to M-values",
}
CORRECTION_DESCRIPTIONS = {
    "none": "leaves the view as it is",
    "align": "standardises each site by itself, without labels",
    "centre": "takes out each sample's overall level and spread",
    "project": "takes out the directions in which the training sites differ",
    "drop": "leaves out the features that differ most between the training sites",
}
SITE_CORRECTIONS = ("project", "drop")  # These are fitted on the samples' site labels.
# These make each feature's score depend on the others.
PROJECTION_CORRECTIONS = ("centre", "project")


@dataclass(eq=False, repr=False, kw_only=True)
class PreprocessingSettings(Settings):
    """The transform, filters, imputation and site correction of one view."""

    transform: str = define_setting(
        "auto",
        "auto detects counts, intensities, proportions, betas, and skewed or log-scale values",
        legal=("auto", *TRANSFORM_DESCRIPTIONS),
    )
    role: str = define_setting(
        "auto",
        "clinical variables are not shrunk like omics; auto takes a view named clinical for them",
        legal=("auto", "clinical", "omics"),
    )
    max_feature_missing: float = define_setting(
        0.5, "Drop a feature that is missing in more than this fraction of samples", legal=(0, 1)
    )
    max_sample_missing: float = define_setting(
        1.0, "Treat a view as absent where more than this fraction of it is missing", legal=(0, 1)
    )
    min_variance: float = define_setting(
        0.0, "Drop a feature of lower variance, after the transform"
    )
    min_allele_frequency: float = define_setting(
        0.01, "In a view of 0/1/2 genotypes, drop rarer variants", legal=(0, 0.5)
    )
    max_features: int = define_setting(
        10_000, "A wider view is screened by an F test, down to this or fewer", legal=(1, math.inf)
    )
    impute: str = define_setting(
        "median", "knn stores the training patients in the model", legal=("median", "knn")
    )
    neighbours: int = define_setting(10, "Patients that knn imputation averages", legal=(1, 10_000))
    correction: str = define_setting(
        "auto",
        "For differences between sites; auto chooses none or align, by the held-out sites",
        legal=("auto", *CORRECTION_DESCRIPTIONS),
    )


def is_clinical_view(view: str, settings: PreprocessingSettings) -> bool:
    return settings.role == "clinical" or (settings.role == "auto" and view.lower() == "clinical")


def list_clinical_views(settings: Mapping[str, PreprocessingSettings]) -> list[str]:
    """Return the clinical views, which are not shrunk like omics; empty if no view is omics."""
    view_names = [view for view in settings if is_clinical_view(view, settings[view])]
    return view_names if len(view_names) < len(settings) else []


def describe_transform(view_summary: Mapping[str, Any]) -> str:
    """Describe the transform in `view_summary`, a view's entry in `BundleInfo.preprocessing`."""
    return TRANSFORM_DESCRIPTIONS[view_summary["transform"]].format(
        offset=view_summary.get("offset", 1)
    )
