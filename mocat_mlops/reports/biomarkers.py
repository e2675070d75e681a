"""The report of a biomarker study."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mocat_mlops.errors import format_count
from mocat_mlops.outcomes.base import Outcome, round_significant
from mocat_mlops.reports.document.formatting import (
    format_class_name,
    format_estimate,
    format_p_value,
    join_words,
)
from mocat_mlops.reports.document.html import Figure, Records, Report, Section
from mocat_mlops.reports.plots import charts, embeddings
from mocat_mlops.reports.sections import common
from mocat_mlops.studies.biomarkers import Indices
from mocat_mlops.studies.directions import Direction
from mocat_mlops.studies.enrichment import Enrichment
from mocat_mlops.studies.markers import BiomarkerResult

MAX_TABLE_ROWS = 10
SPLIT_TITLES = ("On the rows that ranked them", "On the held-out rows")


def build_biomarker_report(
    markers: BiomarkerResult, model: str, enrichment: Enrichment | None
) -> Report:
    """Return the report. `enrichment` is None if no gene sets were given."""
    rows = _build_marker_rows(markers)
    pairs = _build_set_rows(markers, "pairs")
    triples = _build_set_rows(markers, "triples")
    sections = [_build_markers_section(markers, rows)]
    if pairs:
        sections.append(_build_joint_effects_section(markers, triples or pairs))
    if enrichment is not None:
        sections.append(_build_enrichment_section(enrichment.rows))
    csv_tables = {
        "biomarkers.csv": rows,
        "pairs.csv": pairs,
        "triples.csv": triples,
        "random.csv": _build_set_rows(markers, "random"),
        "enrichment.csv": enrichment.rows if enrichment else [],
    }
    description = f"{common.describe_cohort(markers.cohort)} The settings are those of {model}."
    conclusion = list(_format_conclusion(markers, rows, enrichment))
    return Report(
        f"Biomarkers in {markers.cohort.title}", description, conclusion, sections, csv_tables
    )


def _get_effect_columns(markers: BiomarkerResult) -> tuple[str, str]:
    """Return the CSV column names for the increase in loss and the decrease in the main metric."""
    return (
        f"{markers.cohort.outcome.loss_metric}_rise",
        f"{markers.cohort.outcome.main_metric}_drop",
    )


def _build_marker_rows(markers: BiomarkerResult) -> list[dict[str, Any]]:
    ranking = markers.ranking
    held_out_estimates = markers.estimate_held_out_effects()
    rise, drop = (ranking.stack_repeats(name).astype(float) for name in ("rise", "drop"))
    rise_column, drop_column = _get_effect_columns(markers)
    columns = {
        rise_column: rise.mean(0),
        f"{rise_column}_sd": rise.std(0, ddof=1),
        drop_column: drop.mean(0),
        "repeats_in_top": (ranking.ranks <= ranking.top_count).sum(0),
        "best_rank": ranking.ranks.min(0),
        "worst_rank": ranking.ranks.max(0),
    }
    held_out_columns = ("held_out_rise", "held_out_low", "held_out_high")
    return [
        dict(zip(("rank", "view", "feature"), (rank, *markers.names[feature_index]), strict=True))
        | _describe_direction(markers.cohort.outcome, markers.directions.get(feature_index))
        | {name: values[feature_index].item() for name, values in columns.items()}
        | dict(zip(held_out_columns, held_out_estimates.get(feature_index, ()), strict=False))
        for rank, feature_index in enumerate(ranking.order.tolist(), 1)
    ]


def _describe_direction(outcome: Outcome, direction: Direction | None) -> dict[str, Any]:
    """Return a marker's direction as text, and its correlation with each class, value or risk."""
    phrases = []
    columns: dict[str, Any] = {}
    for component in outcome.components:
        component_outcome = component.outcome
        correlations = (
            direction.correlations[component.column_slice]
            if direction
            else np.full(component_outcome.output_count, np.nan)
        )
        names = component_outcome.prediction_names
        if len(names) > 1:
            phrase = f"higher in {format_class_name(names[int(correlations.argmax())])}"
            if len(names) > 2:
                phrase += f", lower in {format_class_name(names[int(correlations.argmin())])}"
            phrases.append(phrase)
        else:
            phrases.append(f"{'rises' if correlations[0] > 0 else 'falls'} with {names[0]}")
        for name, correlation in zip(names, round_significant(correlations, 3), strict=True):
            columns[f"correlation_{name}"] = correlation
    level = f"level {direction.level}: " if direction and direction.level else ""
    return {"direction": level + "; ".join(phrases) if direction else "", **columns}


def _build_set_rows(markers: BiomarkerResult, set_kind: str) -> list[dict[str, Any]]:
    """Return a CSV row per marker set of `set_kind`, in descending order of joint effect."""
    rise_column, drop_column = _get_effect_columns(markers)
    sets: Indices = getattr(markers.sets, set_kind)
    rise = markers.average_effect(f"{set_kind}.rise")
    drop = markers.average_effect(f"{set_kind}.drop")
    single_effect_sums = markers.ranking.stack_repeats("rise").mean(0)[sets].sum(1)
    rows = []
    for set_index, feature_indices in enumerate(sets):
        row: dict[str, Any] = {
            f"marker{ordinal}": ":".join(markers.names[feature_index])
            for ordinal, feature_index in enumerate(feature_indices, 1)
        }
        row[rise_column] = rise[set_index, 0]
        row["sum_of_singles"] = float(single_effect_sums[set_index])
        row[drop_column] = drop[set_index, 0]
        if markers.held_out.any():
            row["held_out_rise"] = rise[set_index, 1]
        rows.append(row)
    return sorted(rows, key=lambda row: -row[rise_column])


def _format_conclusion(
    markers: BiomarkerResult, rows: Records, enrichment: Enrichment | None
) -> Iterator[str]:
    ranking = markers.ranking
    top_rows = rows[: ranking.top_count]
    score_title, loss_title = common.get_score_and_loss_titles(markers.cohort.outcome)
    model_score, _ = markers.evaluate_model()
    support = markers.support
    patients = format_count(
        int(markers.evaluation_mask.sum()), f"held-out {common.get_sample_noun(markers.cohort)}"
    )
    if markers.held_out.any():
        paragraph = f"The refitted model's {score_title} on {patients} is {model_score:.2f}."
    else:
        paragraph = (
            f"The refitted model's tuning {score_title}, which is optimistic, is {model_score:.2f}."
        )
    if not support.beats_null_model:
        paragraph += (
            f" Its {loss_title} is not clearly lower than that of the null model, so"
            " the ranking may be noise."
        )
    elif support.may_be_noise:
        paragraph += (
            " The clinical variables alone may account for that, so the ranking of the omics may"
            " be noise."
        )
    names = join_words([f"{row['feature']} ({row['view']})" for row in top_rows[:3]])
    features = format_count(len(rows), "feature")
    yield f"{paragraph} Of {features} in use, it relies most on {names}."
    yield (
        "Do not benchmark these markers on the same patients: they were chosen on them, so the"
        " estimate would be optimistic, even for noise. For a small set without that bias, use"
        " `mocat train --panel N`, which chooses it again inside every fold."
    )
    if markers.has_unselected_features:
        stable_count = sum(row["repeats_in_top"] == len(ranking.repeats) for row in top_rows)
        yield (
            f"{stable_count} of the top {len(top_rows)} are in the top in all"
            f" {len(ranking.repeats)} repeats,"
            f" and two repeats share {ranking.compute_mean_overlap():.0f} on average. The repeats"
            " have the same patients, so another cohort would agree less."
        )
    else:
        yield "So few are all in the top, which then says nothing of them. Try a smaller --top."
    if support.held_out_rise:
        tested_rows = [top_rows[index] for index in markers.top_omics_indices]
        clear_count = sum(row["held_out_low"] > 0 for row in tested_rows)
        verdict = "support" if support.is_confirmed else "do not confirm"
        noun = "omics marker" if support.has_clinical_view else "marker"
        yield (
            f"The held-out rows, which played no part in the ranking, {verdict} it. There,"
            f" removing a top {noun} raises the {loss_title} by"
            f" {format_estimate(support.held_out_rise, '.2g')} on average."
            f" {noun.capitalize()}s that clearly raise it: {clear_count} of {len(tested_rows)},"
            f" where chance would give about {0.025 * len(tested_rows):.1f}."
        )
    if len(markers.sets.random) and markers.has_unselected_features:
        yield _format_random_comparison(markers)
    if enrichment is not None:
        enriched_sets = [row["gene_set"] for row in enrichment.rows if row["q"] < 0.05]
        names = join_words(enriched_sets or ["none"], 3)
        yield (
            f"Gene sets enriched at a false discovery rate of 5%: {names}. The test knew"
            f" {format_count(enrichment.marker_gene_count, 'gene')} of the top markers, and"
            f" {enrichment.tested_gene_count:,} of all the features."
        ) + (" As the ranking may be noise, so may this." if support.may_be_noise else "")


def _format_random_comparison(markers: BiomarkerResult) -> str:
    set_kind = markers.tested_set_name
    t_statistic, p = markers.run_welch_test()
    p_text = format_p_value(p) if p < 0.001 else f"= {format_p_value(p)}"
    paragraph = (
        f"The paper's t-test of the top markers' {set_kind} against {len(markers.sets.random):,}"
        f" random ones gives t = {t_statistic:.1f}, p {p_text}. That proves nothing:"
        f" {set_kind} chosen for their effect beat random ones by construction, unless they are"
        " tested on other rows."
    )
    if not markers.held_out.any():
        return f"{paragraph} No rows were held out here."
    lead = markers.estimate_gain_over_random()
    is_ahead = markers.support.beats_random_sets(lead)
    verdict = "clearly beat them too" if is_ahead else "are not shown to beat them"
    lead_text = format_estimate(lead, ".2g")
    return f"{paragraph} On the held-out rows they {verdict}: their lead is {lead_text}."


def _build_markers_section(markers: BiomarkerResult, rows: Records) -> Section:
    ranking = markers.ranking
    top_rows = rows[: ranking.top_count]
    repeat_count = len(ranking.repeats)
    rise_column, drop_column = _get_effect_columns(markers)
    score_title, loss_title = common.get_score_and_loss_titles(markers.cohort.outcome)
    header = ["", "Feature", "View", "Direction", f"Rise in {loss_title}", f"Drop in {score_title}"]
    header += ["In the top", "Ranks"]
    if markers.held_out.any():
        header.append("Rise on held-out rows")
    table = [header]
    for row in top_rows:
        cells = [
            str(row["rank"]),
            row["feature"],
            row["view"],
            row["direction"],
            f"{row[rise_column]:.2g}",
            f"{row[drop_column]:.2%}",
            f"{row['repeats_in_top']} of {repeat_count}",
            f"{row['best_rank']} to {row['worst_rank']}",
        ]
        if markers.held_out.any():
            estimate = [row[f"held_out_{suffix}"] for suffix in ("rise", "low", "high")]
            cells.append(format_estimate(estimate, ".2g"))
        table.append(cells)
    text = (
        f"The model is refitted in each fold of {repeat_count} repeats of cross-validation, and"
        " each feature in turn is set to its training mean in the fold's own rows. The rank follows"
        f" the rise in {loss_title}, as the drop in {score_title} can tie at zero. Correlated"
        " features share their effect, and an effect on a model does not imply causation. The"
        " direction is the feature's marginal association, on the rows that ranked it."
    )
    names = [row["feature"] for row in top_rows]
    views = [row["view"] for row in top_rows]
    importance_by_repeat = ranking.stack_repeats("rise")[:, ranking.top]
    chart = charts.plot_marker_importances(
        names, views, importance_by_repeat, list(ranking.schema.views)
    )
    return Section("The top markers", [text], table, [Figure("markers", "The top markers.", chart)])


def _build_joint_effects_section(markers: BiomarkerResult, rows: Records) -> Section:
    rise_column, _ = _get_effect_columns(markers)
    _, loss_title = common.get_score_and_loss_titles(markers.cohort.outcome)
    set_kind = markers.tested_set_name
    split_titles = SPLIT_TITLES if markers.held_out.any() else SPLIT_TITLES[:1]
    samples = {
        split_title: {
            f"The top markers' {set_kind}": markers.average_effect(f"{set_kind}.rise")[
                :, split_index
            ],
            f"Random {set_kind}": markers.average_effect("random.rise")[:, split_index],
        }
        for split_index, split_title in enumerate(split_titles)
    }
    chart = charts.plot_histograms(samples, f"Rise in {loss_title}")
    caption = f"Joint effects of {set_kind}, each marker from another view."
    figures = [Figure("random", caption, chart)]
    pairs = zip(
        markers.sets.pairs.tolist(), markers.average_effect("pairs.rise")[:, 0], strict=True
    )
    effects = {
        (markers.names[first_index], markers.names[second_index]): rise
        for (first_index, second_index), rise in pairs
        if rise > 0
    }
    if effects:
        caption = (
            f"Chord diagrams of the {embeddings.MAX_CHORDS} strongest pairs between each two"
            " views. A wider chord is a greater joint effect."
        )
        figures.append(
            Figure(
                "chords",
                caption,
                embeddings.plot_chord_diagrams(effects, list(markers.ranking.schema.views)),
            )
        )
    table = [[set_kind.capitalize(), f"Rise in {loss_title}", "Sum of their single rises"]]
    for row in rows[:MAX_TABLE_ROWS]:
        names = " + ".join(
            marker_name for key, marker_name in row.items() if key.startswith("marker")
        )
        table.append([names, f"{row[rise_column]:.2g}", f"{row['sum_of_singles']:.2g}"])
    effect_pairs = np.array([[row[rise_column], row["sum_of_singles"]] for row in rows])
    mean_joint_effect, mean_single_sum = effect_pairs.mean(0)
    text = (
        f"The mean joint effect of the {set_kind} is {mean_joint_effect:.2g}, and the mean sum of"
        f" their single effects is {mean_single_sum:.2g}. Only the difference between the two could"
        " be an interaction."
    )
    return Section("Markers across views", [text], table, figures)


def _build_enrichment_section(rows: Records) -> Section:
    table: list[Sequence[str]] = [["Gene set", "Markers", "Expected", "p", "q", "Genes"]]
    for row in rows[:MAX_TABLE_ROWS]:
        significance_cells = (format_p_value(row[name]) for name in ("p", "q"))
        count_cells = str(row["markers"]), f"{row['expected']:.2f}"
        table.append([row["gene_set"], *count_cells, *significance_cells, row["marker_genes"]])
    text = (
        "A hypergeometric test of the top markers' genes against those of all tested features, with"
        " Benjamini-Hochberg q-values. A gene with many features is more likely to be a marker."
    )
    if not rows:
        return Section("Gene sets", ["No gene set holds a top marker."], [])
    return Section("Gene sets", [text], table)
