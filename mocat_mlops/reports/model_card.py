"""The model card, in Markdown."""

from collections.abc import Iterator, Sequence

from mocat_mlops.bundle.metadata import BundleInfo
from mocat_mlops.errors import format_count, format_list
from mocat_mlops.reports.document.formatting import (
    capitalise_first,
    escape_markdown,
    format_estimate,
    format_number,
)
from mocat_mlops.reports.run_descriptions import describe_model_kind
from mocat_mlops.reports.sections.accepted_findings import format_accepted_findings
from mocat_mlops.reports.sections.omics_verdict import CLAUSE_BY_VERDICT, format_omics_verdict
from mocat_mlops.settings import defaults
from mocat_mlops.settings.preprocessing import describe_transform

MAX_LISTED_PANEL_FEATURES = 50
DESCRIPTION_BY_COLUMN_PREFIX = {
    "prediction_set": "the classes that cannot be ruled out, at `--coverage`",
    "prediction": "the predicted class",
    "p_": "the calibrated probability of each class",
    "predicted_": "the predicted value",
    "low_": "the lower bound of its interval, at `--coverage`",
    "high_": "the upper bound",
    "risk_group": "low, intermediate or high",
    "median_survival": "the time by which half of such patients have had the event",
}
UNCERTAINTY_METRIC_TITLES = {
    "coverage": f"Coverage of the {defaults.COVERAGE:.0%} prediction sets or intervals",
    "set_size": "Their mean size",
    "interval_width": "Their mean width",
    "calibration_slope": "Calibration slope",
    "calibration_error": "Calibration error",
}
CONFIDENCE_DESCRIPTIONS = {"confnet": "ConfNet's estimate that the prediction is right"}


def render_model_card(
    info: BundleInfo, name: str | None = None, instructions: Sequence[str] = ()
) -> str:
    """Return the model card. `name` is the registered name, if it differs from the bundle's.

    `instructions` replace the sentence on how to score with the registry.
    """
    score_command = _format_score_command(name or info.name, "VERSION")
    default_instruction = f"Run {score_command}, with a version's number, `prod` or `candidate`."
    # Use lists, as MLflow's UI draws a table's cells with no space between them.
    sections = {
        **_build_metric_sections(info),
        **_format_added_value(info),
        "How to score": [*(instructions or [default_instruction]), *_describe_columns(info)],
        "Inputs": _describe_inputs(info),
        "Data": _describe_data(info),
        "Limits": _describe_limits(info),
    }
    lines = [
        "**For research use only.** It is not validated for diagnosis or treatment.",
        "",
        _describe_purpose(info),
    ]
    for title, body in sections.items():
        lines += ["", f"### {title}", "", *(f"- {bullet}" for bullet in body)]
    return "\n".join([*lines, ""])


def describe_registered_model(info: BundleInfo, name: str) -> str:
    """Return the description of the registered model `name`, which holds for all its versions."""
    score_command = _format_score_command(name, "prod")
    return (
        f"{_describe_purpose(info)} Each version has a model card, with its metrics. `prod` is the"
        f" version in use, and `candidate` the newest. Score with {score_command}."
    )


def _describe_purpose(info: BundleInfo) -> str:
    return f"{describe_model_kind(info.kind)}, for the {_escape_truncated(info.outcome)}."


def _format_score_command(name: str, version: str) -> str:
    return f"`mocat-score --model registry:/{name}/{version} patients.csv`"


def _escape_truncated(text: object) -> str:
    return escape_markdown(str(text)[:300])


def _describe_data(info: BundleInfo) -> Iterator[str]:
    provenance = {key: _escape_truncated(value) for key, value in info.provenance.items()}
    origin = " of the original model" if "adapted_to" in provenance else ""
    synthetic_note = " (synthetic)" if "synthetic" in provenance else ""
    text_by_label = {
        f"Cohort{origin}": provenance.get("dataset", "") + synthetic_note,
        "Features shared with": provenance.get("shared_with"),
        "Adapted from": provenance.get("parent"),
        "Adapted to": provenance.get("adapted_to"),
        "Patients there": provenance.get("adapted_patients"),
        "Of them with labels": provenance.get("adapted_labels"),
        "Their outcomes there": provenance.get("adapted_outcome"),
        "Prevalence given": provenance.get("adapted_prevalence"),
        "What was changed": provenance.get("adaptation"),
        f"Split{origin}": provenance.get("split"),
        f"Training samples{origin}": provenance.get("train_rows"),
        f"Training outcomes{origin}": provenance.get("train_outcome"),
        "Test samples": None if origin else provenance.get("test_rows"),
        **{
            capitalise_first(key.replace("_", " ")): provenance.get(key)
            for key in info.outcome.get_run_params()
        },
        "Seed": provenance.get("seed"),
        "Data hash": provenance.get("data_hash", "")[:16],
        "Code": provenance.get("code_version"),
    }
    return (f"{label}: {text}" for label, text in text_by_label.items() if text)


def _format_metric_set_titles(info: BundleInfo) -> dict[str, str]:
    """Return a title that names the patients of each set of metrics, by their prefix."""
    provenance = {key: _escape_truncated(value) for key, value in info.provenance.items()}

    def describe_samples(count_key: str, noun: str, cohort_key: str) -> str:
        samples = " ".join(filter(None, ["the", provenance.get(count_key), noun]))
        return f"{samples} of {provenance[cohort_key]}" if cohort_key in provenance else samples

    if "adapted_to" in provenance:
        patients = describe_samples("adapted_labels", "labelled patients", "adapted_to")
        return {"cv": f"Cross-validated on {patients}"}
    training_samples = describe_samples("train_rows", "training samples", "dataset")
    return {
        "test": f"On {describe_samples('test_rows', 'test samples', 'dataset')}",
        "cv": f"Cross-validated on {training_samples}, with the optimism of tuning removed",
        "new_site": f"Expected at a new site, from {training_samples}",
    }


def _format_added_value(info: BundleInfo) -> dict[str, list[str]]:
    """Return the added-value section. An adapted model has none: the verdict is its parent's."""
    sentences = [
        _escape_truncated(format_omics_verdict(verdict, component.suffix))
        for component in info.outcome.components
        if (verdict := info.provenance.get(f"added_value{component.suffix}")) in CLAUSE_BY_VERDICT
    ]
    return {"Added value": sentences} if sentences and "adapted_to" not in info.provenance else {}


def _build_metric_sections(info: BundleInfo) -> dict[str, list[str]]:
    sections = {
        f"{title}, with 95% intervals": lines
        for prefix, title in _format_metric_set_titles(info).items()
        # With no test rows, a model's metrics for a new site are its cross-validated ones.
        if not (prefix == "cv" and f"new_site_{info.outcome.loss_metric}" in info.metrics)
        and (lines := list(_format_metrics(prefix, info)))
    }
    site_clause = " at this site" if "adapted_to" in info.provenance else ""
    return sections or {"Metrics": [f"It has not been tested{site_clause}. See `mocat evaluate`."]}


def _format_metrics(prefix: str, info: BundleInfo) -> Iterator[str]:
    outcome = info.outcome
    titles = {
        name: outcome.metrics[name].title for group in outcome.headline_metrics for name in group
    }
    for name, title in (titles | UNCERTAINTY_METRIC_TITLES).items():
        keys = (f"{prefix}_{name}{suffix}" for suffix in ("", "_low", "_high"))
        if estimate := [info.metrics[key] for key in keys if key in info.metrics]:
            formatted_estimate = (
                format_estimate(estimate) if len(estimate) > 1 else format_number(estimate[0])
            )
            value, space, interval = formatted_estimate.partition(" ")
            yield f"{_escape_truncated(capitalise_first(title))}: **{value}**{space}{interval}"


def _describe_columns(info: BundleInfo) -> Iterator[str]:
    yield (
        "The file has a row for each patient: `sample`, and raw values in columns named"
        " `view:feature`. The output has `sample`, `warnings` (read them), and these columns:"
    )
    column_prefixes = (
        next((prefix for prefix in DESCRIPTION_BY_COLUMN_PREFIX if column.startswith(prefix)), None)
        for column in info.outcome.output_columns
    )
    for prefix in dict.fromkeys(filter(None, column_prefixes)):
        ellipsis = "…" if prefix.endswith("_") else ""
        yield f"`{prefix}{ellipsis}` is {DESCRIPTION_BY_COLUMN_PREFIX[prefix]}."
    if "confidence" in info.outcome.output_columns:
        default_description = "the probability of the predicted class"
        description = CONFIDENCE_DESCRIPTIONS.get(info.confidence, default_description)
        yield f"`confidence` is {description}."
    yield from info.outcome.usage_notes


def _describe_inputs(info: BundleInfo) -> Iterator[str]:
    for view, features in info.views.items():
        max_listed = MAX_LISTED_PANEL_FEATURES if info.kind == "panel" else 2
        feature_list = escape_markdown(
            format_list([feature[:100] for feature in features], max_listed)
        )
        feature_count = format_count(len(features), "feature")
        clauses = [f"**{_escape_truncated(view)}**: {feature_count} ({feature_list})"]
        thresholds = info.drift_thresholds[view]
        # A clinical view has `ranges`, as one range for variables of different units means nothing.
        if thresholds.ranges is None and (value_range := thresholds.typical_range):
            clauses.append(f"raw values mostly from {value_range[0]:g} to {value_range[1]:g}")
        view_settings = info.preprocessing[view]
        if view_settings["transform"] != "none":
            clauses.append(f"transformed by the model: {describe_transform(view_settings)}")
        yield "; ".join(clauses)


def _describe_limits(info: BundleInfo) -> Iterator[str]:
    has_site_metrics = int(info.provenance.get("adapted_labels", 0)) > 0
    population = "those of the adaptation site" if has_site_metrics else "the training cohort"
    yield (
        f"The metrics, the calibration and the coverage hold for patients like {population},"
        " measured the same way. Another site, platform or mix of patients needs its own test."
    )
    if not info.lineage:
        for view, site in info.aligned_views.items():
            yield (
                f"View {_escape_truncated(view)} was trained on sites that were each standardised,"
                f" and expects the scale of {_escape_truncated(site)}. The metrics assume that any"
                " other site is aligned first, with `mocat adapt` (no labels needed) or"
                " `mocat evaluate --align`."
            )
    accepted_findings = info.provenance.get("accepted_findings", "").splitlines()
    yield from map(_escape_truncated, format_accepted_findings(accepted_findings))
    yield "Missing values are imputed, and an absent view is omitted. Both reduce accuracy."
    if info.holds_patients:
        yield "It holds its training patients' values, without ids. Guard it as you do the cohort."
