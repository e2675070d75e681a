"""The descriptions of a training's runs, in Markdown, for MLflow's UI."""

from collections.abc import Iterable, Mapping, Sequence

from mocat_mlops.reports.document.formatting import capitalise_first, escape_markdown

MODEL_DESCRIPTIONS = {
    "mocat": "MOCAT (a neural network with an autoencoder for each view)",
    "mmn": "a vote of neighbours in fused patient-similarity networks",
    "ensemble": "a weighted mean of MOCAT, the fused network, linear models and trees",
    "linear": "the linear model with the lowest cross-validated loss",
    "weighted": "a ridge-penalised linear model with a weight for each view",
    "ranks": "an elastic net on each feature's approximate rank",
    "panel": "a linear model of a few features, selected inside every fold",
    "baseline": "a ridge-penalised linear model of all features",
    "sparse": "an elastic-net linear model that selects its features",
    "trees": "an ensemble of randomised decision trees",
    "clinical": "a linear model of the clinical variables alone",
}
METRIC_PREFIX_NOTE = (
    "`test_` metrics are on patients that were held out, and `cv_` metrics are cross-validated"
    " with the optimism of tuning removed. `cv_tuning_` metrics chose the settings, so do not"
    " report them."
)
OBJECTIVE_NOTE = (
    "`cv_search_objective` is the out-of-fold loss that tuning minimises: **lower is better**."
)


def describe_model_kind(kind: str) -> str:
    return capitalise_first(MODEL_DESCRIPTIONS.get(kind, "a model"))


def format_training_note(
    summary: Iterable[str],
    verdict_table: Sequence[Sequence[str]],
    links: Mapping[str, str],
    kinds: Iterable[str],
) -> str:
    """Return the description of a training's parent run. `links` maps link text to URL."""
    verdict_list = "\n".join(
        "- {} **{}**. {}".format(*map(escape_markdown, row)) for row in verdict_table[1:]
    )
    link_line = " · ".join(f"[{escape_markdown(text)}]({url})" for text, url in links.items())
    run_list = "\n".join(f"- `{kind}`: {MODEL_DESCRIPTIONS.get(kind, 'a model')}" for kind in kinds)
    return "\n\n".join(
        [
            link_line,
            escape_markdown(" ".join(summary)),
            verdict_list,
            "The runs under this one:",
            run_list,
            f"{METRIC_PREFIX_NOTE} {OBJECTIVE_NOTE}",
        ]
    )


def format_conclusion_note(conclusion: Iterable[str]) -> str:
    paragraphs = [escape_markdown(paragraph.replace("`", "")) for paragraph in conclusion]
    return "\n\n".join([*paragraphs, "The whole report is `report.html`, under **Artifacts**."])


def format_verdict_list(table: Sequence[Sequence[str]]) -> str:
    """Return a list item for each row, as MLflow's UI draws no space between a table's cells."""
    (_, *titles), *rows = table
    items = []
    for label, *cells in rows:
        pairs = zip(titles, cells, strict=True)
        text = "; ".join(f"{title}: {cell}" for title, cell in pairs if cell != "-")
        items.append(f"- **{escape_markdown(label)}**. {escape_markdown(text)}")
    return "\n".join(items)


def format_unregistered_note(kind: str) -> str:
    return (
        f"{describe_model_kind(kind)}. It is a baseline for the other models and a member of"
        f" the ensemble, and is not registered under this name.\n\n{METRIC_PREFIX_NOTE}"
    )


def format_trial_note(is_chosen: bool = False) -> str:
    if is_chosen:
        opening = "**Chosen**: the final model has this trial's settings."
    else:
        opening = "One trial of the search."
    return f"{opening} {OBJECTIVE_NOTE} It is not the model's performance."
