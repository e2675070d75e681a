"""Opening the models of a validation, each with the clinical model of its training."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from mocat_mlops.bundle.metadata import BundleInfo
from mocat_mlops.bundle.session import Bundle
from mocat_mlops.errors import MocatError
from mocat_mlops.outcomes.base import Outcome
from mocat_mlops.settings.preprocessing import PreprocessingSettings, is_clinical_view
from mocat_mlops.tracking.clinical_model import find_clinical_version
from mocat_mlops.tracking.resolve import find_bundle
from mocat_mlops.tracking.training_record import TrainingRecord


class OpenedModel(NamedTuple):
    path: Path
    bundle: Bundle
    record: TrainingRecord
    clinical_label: str | None  # of its comparator; None if the store has none


class OpenedModels(NamedTuple):
    """Both mappings are keyed by label."""

    requested: Mapping[str, OpenedModel]
    clinical: Mapping[str, Bundle]  # their comparators, other than those in `requested`


def open_models(label_by_path: Mapping[Path, str], device: str) -> OpenedModels:
    """Open the bundles and their comparators. Raise unless their outcomes can be compared."""
    requested = {}
    clinical: dict[str, Bundle] = {}
    for path, label in label_by_path.items():
        bundle = Bundle(path, device)
        clinical_label = None
        if has_omics(bundle.info) and (version := find_clinical_version(bundle.info)):
            clinical_label = str(version)
            if clinical_label not in (*label_by_path.values(), *clinical):
                clinical[clinical_label] = Bundle(find_bundle(f"registry:/{version}")[0], device)
        is_unique = list(label_by_path.values()).count(label) == 1
        record = TrainingRecord.from_store(bundle.info)
        requested[label if is_unique else str(path)] = OpenedModel(
            path, bundle, record, clinical_label
        )
    _check_comparable({label: model.bundle.info.outcome for label, model in requested.items()})
    return OpenedModels(requested, clinical)


def list_clinical_inputs(info: BundleInfo) -> list[str]:
    """Return the model's clinical views, even if it has no other."""
    return [
        view
        for view, fitted in info.preprocessing.items()
        if is_clinical_view(view, PreprocessingSettings(role=fitted.get("role", "auto")))
    ]


def has_omics(info: BundleInfo) -> bool:
    return len(list_clinical_inputs(info)) < len(info.views)


def _check_comparable(outcome_by_label: Mapping[str, Outcome]) -> None:
    (first_label, first_outcome), *other_outcomes = outcome_by_label.items()
    for label, outcome in other_outcomes:
        if _get_comparison_key(first_outcome) != _get_comparison_key(outcome):
            raise MocatError(
                f"{first_label} is for the {first_outcome}, and {label} for the {outcome}."
                " Evaluate each by itself."
            )
        first_positive = _format_positive_classes(first_outcome)
        positive = _format_positive_classes(outcome)
        if first_positive != positive:
            raise MocatError(
                f"The positive class of {first_label} is '{first_positive}', and that of {label} is"
                f" '{positive}', so they cannot share a table. Evaluate each by itself."
            )


def _get_comparison_key(outcome: Outcome) -> list[object]:
    """Return a key that is equal for outcomes that are tested on the same labels."""
    return [component.outcome.get_comparison_key() for component in outcome.components]


def _format_positive_classes(outcome: Outcome) -> str:
    positive_classes = (component.outcome.positive_class for component in outcome.components)
    return ", ".join(filter(None, positive_classes))
