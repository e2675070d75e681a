"""The README of a packaged model: its model card, its installation and a table of its inputs."""

from collections.abc import Iterator, Sequence

from mocat_mlops.bundle.metadata import BundleInfo
from mocat_mlops.data.core.categories import OTHER_LEVEL
from mocat_mlops.drift.value_ranges import TAIL_FRACTION, FeatureRange
from mocat_mlops.reports.document.formatting import escape_markdown
from mocat_mlops.reports.model_card import render_model_card

# The unit that each transform implies for its raw values.
UNIT_BY_TRANSFORM = {
    "counts": "read count",
    "intensity": "raw intensity, 0 if not detected",
    "log": "as in training, not logged",
    "log_ratio": "relative abundance",
    "m_value": "beta value",
}
UNDECLARED_UNIT = "not declared"
PATIENT_WARNING = (
    "**`model.onnx` holds its training patients' values**, without ids. Guard this package as you"
    " do the cohort, and share it only with those who may have the cohort."
)
NO_PATIENT_NOTE = "This package holds no individual patient's values."


def render_package_card(
    info: BundleInfo, label: str, feature_ranges: Sequence[FeatureRange], python_version: str
) -> str:
    """Return README.md. `feature_ranges` has one entry for each feature, or none."""
    reference = "at the adaptation site" if "adapted_to" in info.provenance else "in training"
    lines = [
        f"# {escape_markdown(label)}",
        "",
        PATIENT_WARNING if info.holds_patients else NO_PATIENT_NOTE,
        "",
        render_model_card(info, instructions=list(_describe_installation(info, python_version))),
        "### Each input",
        "",
        f"Give raw values, measured as {reference}, and leave a missing value empty. A clinical"
        " variable's range covers the training patients, and a value outside it gets a warning."
        f" An assay's range omits the lowest and highest {TAIL_FRACTION:.1%} of the values, or is"
        " marked `(view)` if only that of the whole view is known. Ranges are rounded outwards.",
        "",
        f"Where a unit is *{UNDECLARED_UNIT}*, compare your values with the range, and ask the"
        " model's author.",
    ]
    # Clinical views come first, as their values are entered by hand.
    for view in sorted(info.views, key=lambda view: info.drift_thresholds[view].ranges is None):
        lines += ["", f"#### {escape_markdown(view)}", ""]
        lines += ["| Column | Range or levels | Unit |", "|---|---|---|"]
        view_ranges = feature_ranges[info.schema.slices[view]] or [None] * len(info.views[view])
        for cells in _describe_features(info, view, view_ranges):
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join([*lines, ""])


def _describe_installation(info: BundleInfo, python_version: str) -> Iterator[str]:
    yield (
        f"Install Python {python_version}. In this directory, run"
        f" `python{python_version} -m venv .venv`, then `. .venv/bin/activate` (on Windows,"
        " `.venv\\Scripts\\activate`), then `pip install -r requirements.txt`."
    )
    yield (
        "Fill in a copy of `input_template.csv`, and run `python score.pyz input.csv`. It uses no"
        " network. `--help` lists the options, such as `-o predictions.csv` and `--explain`."
    )
    yield (
        "`score.pyz` checks its input as `mocat-score` does. If a message suggests a `mocat`"
        " command, such as `mocat adapt` for another lab's data, ask the model's author."
    )
    codings = info.schema.codings.values()
    if any(coding.alleles for coding in codings):
        yield "To read VCF or PLINK files too, run `pip install cyvcf2 bed-reader pgenlib`."
    if any(coding.shape for coding in codings):
        yield "To read NIfTI images too, run `pip install nibabel`."


def _describe_features(
    info: BundleInfo, view: str, ranges: Sequence[FeatureRange]
) -> Iterator[tuple[str, str, str]]:
    """Yield the table cells of each feature of `view`: its column, its values and its unit."""
    coding = info.schema.get_coding(view)
    thresholds = info.drift_thresholds[view]
    implied_unit = UNIT_BY_TRANSFORM.get(info.preprocessing[view]["transform"], UNDECLARED_UNIT)
    for index, (feature, bounds) in enumerate(zip(info.views[view], ranges, strict=True)):
        unit = coding.get_unit(feature)
        if coding.alleles:
            unit = unit or f"copies of allele {coding.alleles[index].partition('/')[0]}"
        if feature in coding.levels:
            values = _format_levels(coding.levels[feature])
            unit = "category"
        elif thresholds.ranges is not None:
            values = _format_range(thresholds.ranges.get(feature))
        elif bounds or not thresholds.typical_range:
            values = _format_range(bounds)
        else:
            values = f"{_format_range(thresholds.typical_range)} (view)"
        column = _format_literal(f"{view}:{feature}")
        yield column, values, escape_markdown(unit or implied_unit)


def _format_range(bounds: FeatureRange) -> str:
    return f"{bounds[0]:g} to {bounds[1]:g}" if bounds else "not recorded"


def _format_levels(levels: Sequence[str]) -> str:
    names = [_format_literal(level) for level in levels if level != OTHER_LEVEL]
    if OTHER_LEVEL in levels:
        names.append("any other, pooled as rare")
    return ", ".join(names) or "not recorded"


def _format_literal(text: str) -> str:
    """Format `text` for a table cell: as a code span if possible, which can be copied as it is."""
    is_code_safe = text.isprintable() and not set(text) & set("`\\<>")
    return f"`{text.replace('|', '\\|')}`" if is_code_safe else escape_markdown(text)
