"""The classification outcome. `y` holds each row's index into `classes`."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from mocat_mlops import limits
from mocat_mlops.errors import MocatError, format_list
from mocat_mlops.outcomes.base import (
    Array,
    ConformalScores,
    Groups,
    Labels,
    Metric,
    Outcome,
    OutputTable,
    Targets,
)
from mocat_mlops.outcomes.classification import conformal as prediction_sets
from mocat_mlops.outcomes.classification import metrics
from mocat_mlops.outcomes.classification.threshold import (
    compute_conformal_rank,
    compute_sensitivity_threshold,
)
from mocat_mlops.text import make_level_key

PROBABILITY_ROUNDING_ERROR = 5e-8  # A probability that is written as 0 may be this large.
SMALL_CLASS_SIZE = 10  # A class with fewer samples gets a warning.
MIN_GROUP_COUNT = 10  # where the samples are grouped
MIN_RECALIBRATION_CLASS_SIZE = 3
MIN_CONFORMAL_CLASS_SIZE = 5  # at a site, to replace a class's conformal scores
MAX_ODDS_RATIO = 2.0  # of observed to predicted odds
DEFAULT_LABEL_COLUMN = "label"
# Class names that identify the negative class when the user names no positive class.
NEGATIVE_WORDS = frozenset(
    {"benign", "cn", "control", "controls", "ctrl", "false", "hc", "healthy", "nc", "neg"}
    | {"negative", "no", "non-responder", "normal", "unaffected", "wildtype", "wt", "-"}
)


@dataclass(frozen=True)
class Classification(Outcome):
    classes: list[str]
    positive: str | None = None  # of two classes, the one that F1 and sensitivity refer to
    column: str = DEFAULT_LABEL_COLUMN  # of the labels
    sensitivity: float | None = None  # the target that the user requested
    threshold: float | None = None  # of the positive probability; None uses the argmax

    kind = "classification"
    output_tensor_name = "probabilities"
    loss_metric = "log_loss"
    linear_model_title = "Logistic regression"
    distribution_title = "class mix"
    dtype = np.int64

    @classmethod
    def from_labels(cls, labels: Iterable[str], source: str = "The labels") -> Self:
        """Infer the classes and the positive class from `labels`. `source` is for errors."""
        classes = sorted(set(labels))
        if len(classes) > limits.MAX_CLASSES:
            raise MocatError(
                f"{source}: {len(classes):,} different labels ({format_list(classes, 3)}) are over"
                f" the limit of {limits.MAX_CLASSES} classes. Is that the column of classes?"
            )
        spelling_by_key: dict[str, str] = {}
        for label in classes:
            spelling = spelling_by_key.setdefault(make_level_key(label), label)
            if spelling != label:
                raise MocatError(
                    f"{source}: the labels '{spelling}' and '{label}' look like one class. Spell"
                    " them alike, or, if they are two, give them names that differ by more."
                )
        if len(classes) != 2:
            return cls(classes)
        positive = classes[0] if classes[1].lower() in NEGATIVE_WORDS else classes[1]
        return cls(classes, positive)

    def __str__(self) -> str:
        return f"classes {format_list(self.classes, 12)}"

    def infer_from_labels(self, labels: Labels, source: str) -> Self:
        return replace(self.from_labels(map(str, labels), source), column=self.column)

    @property
    def label_columns(self) -> Sequence[str]:
        return [self.column]

    def get_task_key(self) -> list[Any]:
        return sorted(self.classes)

    @property
    def positive_class(self) -> str | None:
        return self.positive

    def get_run_params(self) -> dict[str, str]:
        params = {
            "positive_class": self.positive,
            "sensitivity": self.sensitivity,
            "threshold": self.threshold,
        }
        return {name: str(param) for name, param in params.items() if param is not None}

    def with_positive_class(self, positive: str | None) -> Self:
        if positive and (positive not in self.classes or len(self.classes) != 2):
            raise MocatError(
                f"The positive class '{positive}' must be one of exactly two classes. These are"
                f" {format_list(self.classes)}."
            )
        return replace(self, positive=positive or self.positive)

    def with_target_sensitivity(self, sensitivity: float) -> Self:
        if not self.positive:
            return super().with_target_sensitivity(sensitivity)
        return replace(self, sensitivity=sensitivity)

    def fit_thresholds(self, y: Targets, predictions: Array) -> Self:
        if not self.sensitivity:
            return self
        positive_probabilities = predictions[y == self.positive_code, self.positive_code]
        return replace(
            self, threshold=compute_sensitivity_threshold(positive_probabilities, self.sensitivity)
        )

    def _check_recalibration_labels(self, y: Targets, groups: Groups) -> str | None:
        strata = self.assign_strata(y)
        if len(set(strata)) == 1:
            return f"one class only ('{strata[0]}')"
        class_sizes = {name: len(set(groups[strata == name])) for name in self.classes}
        if sorted(class_sizes.values())[-2] < MIN_RECALIBRATION_CLASS_SIZE:
            return (
                f"{self.summarise_targets(y)}, and two classes need {MIN_RECALIBRATION_CLASS_SIZE}"
                " patients each"
            )
        if self.sensitivity:
            positive_count = class_sizes[self.positive or ""]
            if not compute_conformal_rank(positive_count, self.sensitivity):
                return (
                    f"only {positive_count} of class '{self.positive}', too few for a sensitivity"
                    f" of {self.sensitivity:g}"
                )
        return None

    def update_conformal(
        self, previous: ConformalScores, y: Targets, predictions: Array
    ) -> ConformalScores:
        """Keep the `previous` scores of each class that is rare at the site."""
        pairs = zip(self.compute_conformal_scores(y, predictions), previous, strict=True)
        return [
            site_scores if len(site_scores) >= MIN_CONFORMAL_CLASS_SIZE else previous_scores
            for site_scores, previous_scores in pairs
        ]

    @property
    def intercept_tolerance(self) -> float:
        return math.log(MAX_ODDS_RATIO)

    def predict_classes(self, predictions: Array) -> NDArray[np.intp]:
        """Return each row's predicted class index, by `threshold` if there is one."""
        positive_index = self.positive_code
        if self.threshold is None or positive_index is None:
            return np.asarray(predictions.argmax(1))
        return np.where(
            predictions[:, positive_index] >= self.threshold, positive_index, 1 - positive_index
        )

    def list_predicted_classes(self, predictions: Array) -> list[str]:
        return [self.classes[code] for code in np.unique(self.predict_classes(predictions))]

    def apply_link(self, predictions: Array) -> Array:
        """Return the logits, centred in each row."""
        logits = np.log(predictions.astype(float).clip(PROBABILITY_ROUNDING_ERROR))
        return np.asarray(logits - logits.mean(axis=1, keepdims=True))

    def invert_link(self, linear_outputs: Array) -> Array:
        """Return the softmax of each row."""
        exponentials = np.exp(linear_outputs - linear_outputs.max(axis=1, keepdims=True))
        return np.asarray(exponentials / exponentials.sum(axis=1, keepdims=True))

    @property
    def positive_code(self) -> int | None:
        """The index of the positive class in `classes`, or None if there is none."""
        return self.classes.index(self.positive) if self.positive else None

    def encode_labels(self, labels: Labels) -> Targets:
        """Return each label's class index, or -1 for a label that matches no class."""
        code_by_name = {name: code for code, name in enumerate(self.classes)}
        code_by_key = {make_level_key(name): code for name, code in code_by_name.items()}
        names, name_indices = np.unique(np.array(labels, str), return_inverse=True)
        codes = [
            code_by_name.get(name, code_by_key.get(make_level_key(name), -1)) for name in names
        ]
        return np.array(codes)[name_indices]

    def has_label(self, y: Targets) -> NDArray[np.bool_]:
        return y >= 0

    def assign_strata(self, y: Targets) -> NDArray[np.str_]:
        return np.array(self.classes)[y]

    def assign_label_strata(self, labels: Sequence[str]) -> list[str]:
        """Return `labels`, because a class that only excluded samples have is not in `classes`."""
        return list(labels)

    @property
    def required_strata(self) -> Sequence[str]:
        return self.classes

    def summarise_targets(self, y: Targets, deidentify: bool = False) -> str:
        class_sizes = zip(self.classes, np.bincount(y, minlength=self.output_count), strict=True)
        descriptions = (
            f"class {name}: {size}" if name[:1].isdigit() else f"{name} {size}"
            for name, size in class_sizes
        )
        return format_list(descriptions, 12)

    def count_patients_by_class(self, y: Targets, groups: Groups) -> dict[str, int]:
        return {name: len(set(groups[y == code])) for code, name in enumerate(self.classes)}

    def check_trainable(self, y: Targets, groups: Groups) -> None:
        if not self.classes:
            raise MocatError(f"No sample has a class in '{self.column}'. Check the column.")
        if self.output_count < 2:
            raise MocatError(
                f"Every sample has the label '{self.classes[0]}'. A classifier needs two classes."
            )
        class_sizes = self.count_patients_by_class(y, groups)
        min_size = limits.MIN_STRATUM_SIZE
        small_classes = [
            f"'{name}' has {size}" for name, size in class_sizes.items() if size < min_size
        ]
        if small_classes:
            unit = "groups" if len(set(groups)) < len(groups) else "samples"
            raise MocatError(
                f"A class is too small: cross-validation needs {min_size} training"
                f" {unit} of each, and {format_list(small_classes)}. Check the labels' spelling;"
                " or merge the class or leave it out, with `classes` in a manifest."
            )
        group_count = len(set(groups))
        if group_count < MIN_GROUP_COUNT <= len(groups):
            raise MocatError(
                f"Too few groups: the {len(groups):,} training samples are from {group_count}"
                f" patients or groups, and a model needs {MIN_GROUP_COUNT}. Check that `group`"
                " names the patient. If it names a lab or a batch, give that column as `site`."
            )
        if not self.sensitivity:
            return
        positive_count = class_sizes[self.positive or ""]
        if not compute_conformal_rank(positive_count, self.sensitivity):
            raise MocatError(
                f"--sensitivity {self.sensitivity:g} cannot be set from {positive_count} training"
                f" patients of class '{self.positive}'. They support at most"
                f" {math.floor(100 * positive_count / (positive_count + 1)) / 100}."
            )

    def get_label_warnings(self, y: Targets) -> list[str]:
        class_sizes = Counter(self.assign_strata(y))
        small_classes = format_list(
            f"'{name}' has {size}" for name, size in class_sizes.items() if size < SMALL_CLASS_SIZE
        )
        if not small_classes:
            return []
        return [f"Too few samples for a class's metrics to be reliable: {small_classes}."]

    @property
    def prediction_names(self) -> Sequence[str]:
        return self.classes

    @property
    def output_count(self) -> int:
        return len(self.classes)

    @property
    def metrics(self) -> Mapping[str, Metric]:
        positive = self.positive
        return {
            "accuracy": Metric("accuracy"),
            "log_loss": Metric("log loss", high=math.inf, lower_is_better=True),
            "auc": Metric("AUC"),
            "brier": Metric("Brier score", high=1 if positive else 2, lower_is_better=True),
            "f1": Metric(f"F1 of {positive}" if positive else "F1"),
            "f1_macro": Metric("macro F1"),
            "f1_weighted": Metric("weighted F1"),
            "tpr": Metric(f"sensitivity to {positive}" if positive else "sensitivity"),
            "tnr": Metric("specificity"),
            **{name: Metric(name.upper()) for name in ("ppv", "npv")},
            **{name: Metric(name.upper(), lower_is_better=True) for name in metrics.COMPLEMENTS},
        }

    @property
    def headline_metrics(self) -> Sequence[Sequence[str]]:
        if self.positive:
            return [("accuracy", "f1", "auc", "log_loss"), ("tpr", "tnr", "brier")]
        return [("accuracy", "f1_macro", "auc", "log_loss")]

    @property
    def listed_metrics(self) -> Sequence[str]:
        return "accuracy", "auc"

    @property
    def chance_level(self) -> tuple[str, float]:
        return "auc", 0.5

    @property
    def study_metrics(self) -> Sequence[str]:
        """The MOCAT paper's metrics for this number of classes, and log loss."""
        class_metrics = ("f1", "auc") if self.positive else ("f1_weighted", "f1_macro")
        return "accuracy", *class_metrics, "log_loss"

    def compute_losses(self, y: Targets, predictions: Array) -> Array:
        return metrics.compute_log_losses(y, predictions)

    def compute_null_prediction(self, y: Targets) -> Array:
        return np.bincount(y, minlength=self.output_count) / len(y)

    def compute_weighted_metrics(
        self, y: Targets, predictions: Array, weights: Array
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        return metrics.compute_weighted_metrics(
            y, predictions, self.predict_classes(predictions), self.positive_code, weights
        )

    def compute_confidence_metrics(
        self, y: Targets, predictions: Array, confidence: Array | None
    ) -> dict[str, float]:
        sources = {"top_probability": predictions.max(1), "confnet": confidence}
        rankings = {
            f"ranking_{source}": metrics.compute_confidence_auc(y, predictions, source_confidence)
            for source, source_confidence in sources.items()
            if source_confidence is not None
        }
        return {name: auc for name, auc in rankings.items() if math.isfinite(auc)}

    def compute_diagnostics(self, y: Targets, predictions: Array) -> dict[str, float]:
        is_correct = predictions.argmax(1) == y
        # Without a positive class, every class is compared with the rest.
        class_codes = [
            code for code in range(self.output_count) if self.positive_code in (code, None)
        ]
        calibration_metrics = metrics.fit_calibration_line(
            predictions[:, class_codes], y[:, None] == class_codes
        )
        return {
            "calibration_error": metrics.compute_calibration_error(predictions.max(1), is_correct),
            **calibration_metrics,
        }

    def get_prediction_warning(self, predictions: Array) -> str | None:
        unpredicted_codes = np.setdiff1d(
            range(self.output_count), self.predict_classes(predictions)
        )
        names = format_list((f"'{self.classes[code]}'" for code in unpredicted_codes), 12)
        return f"predicts {names} for none of these patients" if names else None

    @property
    def intercept_names(self) -> list[str]:
        """The calibration key of each class's intercept, in a model adapted with labels."""
        return [f"intercept_{code}" for code in range(self.output_count)]

    def compute_conformal_scores(self, y: Targets, predictions: Array) -> ConformalScores:
        """Return, for each class, the sorted probabilities of that class among its own rows."""
        return [
            prediction_sets.round_scores(np.sort(probabilities[y == code])).tolist()
            for code, probabilities in enumerate(predictions.T)
        ]

    def _build_prediction_sets(
        self, predictions: Array, conformal: ConformalScores, coverage: float
    ) -> NDArray[np.bool_]:
        thresholds = prediction_sets.compute_set_thresholds(conformal, coverage)
        return prediction_sets.build_prediction_sets(
            predictions, self.predict_classes(predictions), thresholds
        )

    def compute_coverage(
        self, y: Targets, predictions: Array, conformal: ConformalScores, coverage: float
    ) -> tuple[Array, dict[str, float]]:
        set_mask = self._build_prediction_sets(predictions, conformal, coverage)
        is_covered = set_mask[np.arange(len(y)), y]
        return is_covered * 1.0, {"set_size": float(set_mask.sum(1).mean())}

    def check_against_null_model(
        self, conformal: ConformalScores, patient_count: int | None, test_count: int = 1
    ) -> str | None:
        # Imported lazily, because the module loads SciPy.
        from mocat_mlops.outcomes.classification.null_model import check_against_class_prior

        # The minimum probability at which each class can be the predicted one.
        min_probabilities = [1 / self.output_count] * self.output_count
        positive_index = self.positive_code
        if self.threshold is not None and positive_index is not None:
            min_probabilities[positive_index] = self.threshold
            min_probabilities[1 - positive_index] = 1 - self.threshold
        return check_against_class_prior(
            self.classes, min_probabilities, conformal, patient_count, test_count
        )

    @property
    def output_columns(self) -> dict[str, type]:
        probabilities = {f"p_{name}": float for name in self.classes}
        return {"prediction": str, "confidence": float, **probabilities, "prediction_set": str}

    @property
    def usage_notes(self) -> Sequence[str]:
        notes = ["It knows only the classes above, and gives every patient one of them."]
        if self.threshold is not None:
            notes.append(
                f"`prediction` is the positive class from a probability of {self.threshold:.3g},"
                f" which aims at a sensitivity of {self.sensitivity:g}."
            )
        return notes

    def format_output_columns(
        self, predictions: Array, confidence: Array, conformal: ConformalScores, coverage: float
    ) -> list[list[Any]]:
        set_masks = self._build_prediction_sets(predictions, conformal, coverage).tolist()
        predicted_codes = self.predict_classes(predictions)
        # `confidence` refers to the most probable class, but a threshold may select the other.
        confidence = np.where(predicted_codes == predictions.argmax(1), confidence, 1 - confidence)
        return [
            self.assign_strata(predicted_codes).tolist(),
            *np.vstack([confidence, predictions.T]).astype(float).round(7).tolist(),
            ["|".join(compress(self.classes, set_mask)) for set_mask in set_masks],
        ]

    def parse_output_columns(self, table: OutputTable) -> Array:
        return np.array([table[f"p_{name}"] for name in self.classes], float).T.clip(
            PROBABILITY_ROUNDING_ERROR
        )

    def summarise_batch(self, table: OutputTable) -> dict[str, float]:
        class_counts = Counter(table["prediction"])
        singleton_count = sum(set_text in self.classes for set_text in table["prediction_set"])
        batch_metrics: dict[str, float] = {
            "rows_without_prediction": class_counts[None],
            "rows_with_one_class": singleton_count,
            **{f"predicted.{name}": class_counts[name] for name in self.classes},
        }
        confidences = [confidence for confidence in table["confidence"] if confidence is not None]
        if confidences:
            batch_metrics["mean_confidence"] = float(np.mean(confidences))
        return batch_metrics

    def select_explained_column(self, prediction: Array) -> int | None:
        return int(self.predict_classes(prediction[None])[0])

    def compute_evidence(self, predictions: Array, column: int) -> Array:
        """Return the log-odds of the class at index `column`."""
        probabilities = predictions.astype(float).clip(1e-30)
        other_probability = np.delete(probabilities, column, axis=1).sum(1)
        return np.asarray(np.log(probabilities[:, column] / other_probability))
