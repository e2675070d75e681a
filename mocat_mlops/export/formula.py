"""Export of a linear model as a table of coefficients, for use in other software.

docs/how-to/panels.md explains the table, and has the R that reads it.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from mocat_mlops.bundle.metadata import BundleInfo
from mocat_mlops.data.core.schema import Coding
from mocat_mlops.errors import MocatError, format_list
from mocat_mlops.export.pipeline_loader import load_pipeline
from mocat_mlops.models.best_linear import BestLinear
from mocat_mlops.models.linear import ClinicalModel
from mocat_mlops.models.panel import Panel
from mocat_mlops.models.registry import LINEAR_MODELS
from mocat_mlops.models.ridge_solver import LinearHead
from mocat_mlops.outcomes.base import Array, Outcome, round_significant
from mocat_mlops.outcomes.classification.outcome import Classification
from mocat_mlops.outcomes.objective import Calibration
from mocat_mlops.outcomes.regression.outcome import Regression
from mocat_mlops.outcomes.regression.scale import MIN_LOG_SCORE
from mocat_mlops.outcomes.survival.outcome import Survival
from mocat_mlops.preprocessing.modules import MAX_Z_SCORE, ViewPreprocessing
from mocat_mlops.preprocessing.transforms import RELATIVE_TRANSFORMS

COLUMNS = (
    *("term", "feature", "view", "level", "allele", "transform", "offset", "reference"),
    *("undetected", "centre", "scale", "clip", "imputed", "least_observed", "time"),
)
SIGNIFICANT_DIGITS = 9  # enough for any float32

Row = dict[str, Any]


class _Equation(NamedTuple):
    """The coefficients of one outcome component."""

    column_names: list[str]
    coefficients: Array  # [1 + standardised columns, column_names], with the intercept first
    constants: list[Row]  # the other terms that convert the linear predictor to a prediction


def build_formula_table(path: Path, info: BundleInfo) -> dict[str, list[Any]]:
    """Return the formula table of the bundle at `path`, by column."""
    _check_linear(info)
    preprocessor, estimator = load_pipeline(path, info)
    heads = [module for module in estimator.head_.modules() if isinstance(module, LinearHead)]
    parameters = np.hstack([np.vstack([head.bias, head.weights]) for head in heads]).astype(float)
    equations = [
        _build_equation(
            component.outcome,
            parameters[:, component.column_slice],
            component.select_settings(estimator.calibration),
        )
        for component in info.outcome.components
    ]
    column_names = [name for equation in equations for name in equation.column_names]
    coefficients = np.hstack([equation.coefficients for equation in equations])
    intercepts = dict(zip(column_names, coefficients[0], strict=True))
    rows: list[Row] = [{"term": "intercept", **intercepts}]
    preprocessing = preprocessor.module_
    coefficients_by_view = torch.from_numpy(coefficients[1:]).split(preprocessing.widths)
    for view_name, view, view_coefficients in zip(
        info.views, preprocessing.views, coefficients_by_view, strict=True
    ):
        uncorrected_coefficients = view.fold_in_correction(view_coefficients).numpy()
        if not view.feature_count:
            continue
        for row, score_index in _iter_feature_terms(info, view_name, view):
            if score_index is None:
                weights = np.zeros(len(column_names))
            else:
                weights = uncorrected_coefficients[score_index]
            rows.append(row | dict(zip(column_names, weights, strict=True)))
    for view_name in info.views:
        missing_codes = info.schema.get_coding(view_name).missing
        rows += [{"term": "missing", "view": view_name, "level": code} for code in missing_codes]
    rows += [row for equation in equations for row in equation.constants]
    return {
        name: [_round_cell(row.get(name)) for row in rows] for name in (*COLUMNS, *column_names)
    }


def _round_cell(cell: Any) -> Any:
    return (
        round_significant(np.array([cell + 0.0]), SIGNIFICANT_DIGITS)[0]
        if isinstance(cell, float)
        else cell
    )


def _check_linear(info: BundleInfo) -> None:
    linear_models = (BestLinear, *LINEAR_MODELS, Panel, ClinicalModel)
    if info.kind not in (model.name for model in linear_models):
        raise MocatError(
            f"{info.name} is not a linear model (its kind is '{info.kind}'), so it has no formula."
            f" The models whose names end in {ClinicalModel.suffix}, {BestLinear.suffix} or"
            f" {Panel.suffix} have one: see `mocat models list`. To export this one, name a file"
            " that ends in .onnx."
        )
    knn_views = [
        view for view, settings in info.preprocessing.items() if settings["impute"] == "knn"
    ]
    if knn_views:
        raise MocatError(
            f"{info.name} imputes {format_list(knn_views)} from its training patients (knn), which"
            " no formula can do. Train with `impute: median`; or with --panel N, and export the"
            " panel."
        )


def _iter_feature_terms(
    info: BundleInfo, view_name: str, view: ViewPreprocessing
) -> Iterator[tuple[Row, int | None]]:
    """Yield a table row for each feature or category level, and its standardised column's index.

    The index is None if the term has no such column, or the column is constant.
    """
    coding: Coding = info.schema.get_coding(view_name)
    terms = zip(view.source.tolist(), view.level.int().tolist(), strict=True)
    score_index_by_term = {
        term: index for index, term in enumerate(terms) if view.inverse_scale[index] > 0
    }
    transform = view.scale
    scales = (1 / view.inverse_scale.double()).tolist()
    centres = view.mean.tolist()
    medians = view.median.tolist()
    reference_values = transform.reference_log_means.double().exp().tolist()
    reference_by_feature = dict(zip(transform.reference.tolist(), reference_values, strict=True))
    for feature_index, feature in enumerate(info.views[view_name]):
        row: Row = {
            "term": "feature",
            "feature": f"{view_name}:{feature}",
            "view": view_name,
            "clip": MAX_Z_SCORE,
            "least_observed": info.preprocessing[view_name]["least_observed"],
        }
        level_by_code = dict(enumerate(coding.levels.get(feature, ())))
        if level_by_code:
            row["transform"] = "category"
        else:
            row["transform"] = view.transform
            row["reference"] = reference_by_feature.get(feature_index)
            if view.transform in ("log", *RELATIVE_TRANSFORMS):
                row["offset"] = float(transform.offset)
            if view.transform == "intensity":
                row["undetected"] = transform.undetected[feature_index].item()
            if coding.alleles:
                row["allele"] = coding.alleles[feature_index]
        for code in level_by_code or [-1]:
            index = score_index_by_term.get((feature_index, code))
            centre = 0.0 if index is None else centres[index]
            scale = 1.0 if index is None else scales[index]
            median = 0.0 if index is None else medians[index]
            # The median is stored as a z-score, so a median of 0 is recovered as rounding error.
            imputed = centre + median * scale
            if abs(imputed) <= 1e-6 * abs(centre):
                imputed = 0.0
            standardisation = {"centre": centre, "scale": scale, "imputed": imputed}
            yield {**row, "level": level_by_code.get(code), **standardisation}, index


def _build_equation(outcome: Outcome, parameters: Array, calibration: Calibration) -> _Equation:
    """Fold `calibration` into the model's `parameters`, which precede its calibration and link."""
    coefficients = parameters * outcome.objective.get_calibration_slopes(calibration)
    coefficients[0] += calibration.get("intercept", 0)
    match outcome:
        case Classification():
            return _build_classification_equation(outcome, coefficients, calibration)
        case Regression():
            return _build_regression_equation(outcome, coefficients, calibration)
        case Survival():
            return _build_survival_equation(outcome, coefficients)
    raise MocatError(f"A model of the {outcome} cannot be written as a formula.")


def _build_classification_equation(
    outcome: Classification, coefficients: Array, calibration: Calibration
) -> _Equation:
    names = [f"coefficient_p_{name}" for name in outcome.classes]
    constants = [{"term": "temperature", **dict.fromkeys(names, calibration["temperature"])}]
    shifts = [calibration.get(name, 0.0) for name in outcome.intercept_names]
    if any(shifts):
        coefficients[0] += shifts
        constants.append({"term": "shift", **dict(zip(names, shifts, strict=True))})
    if (positive_code := outcome.positive_code) is not None:
        # The positive class's coefficients become log odds ratios, and the other class's become 0.
        coefficients = coefficients - coefficients[:, [1 - positive_code]]
        if outcome.threshold is not None:
            constants.append({"term": "threshold", names[positive_code]: outcome.threshold})
    return _Equation(names, coefficients, constants)


def _build_regression_equation(
    outcome: Regression, coefficients: Array, calibration: Calibration
) -> _Equation:
    """Return the equation in the target's units or, for a skewed target, on its log scale."""
    name = f"coefficient_predicted_{outcome.number}"
    mean, deviation, sign, origin, max_score, _ = outcome.scale
    coefficients = coefficients * deviation * (sign or 1)
    coefficients[0] += mean
    # The model clips the log both before and after its calibration.
    bounds = (
        np.array([MIN_LOG_SCORE, max_score]) * calibration["slope"]
        + sign * calibration["intercept"]
    )
    lowest, highest = bounds.clip(max=max_score) * deviation + mean
    constants: list[Row] = []
    if sign:
        log_terms = {"sign": sign, "origin": origin, "lowest": lowest, "highest": highest}
        constants = [{"term": term, name: float(value)} for term, value in log_terms.items()]
    return _Equation([name], coefficients, constants)


def _build_survival_equation(outcome: Survival, coefficients: Array) -> _Equation:
    name = "coefficient_risk"
    baseline = zip(outcome.times, outcome.hazards, strict=True)
    constants = [{"term": "cut", name: cut} for cut in outcome.risk_thresholds]
    constants += [{"term": "hazard", "time": time, name: hazard} for time, hazard in baseline]
    return _Equation([name], coefficients, constants)
