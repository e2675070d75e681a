"""`evaluate`: external validation of models on one or several cohorts."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mocat_mlops.api.arguments import BySample, Views, build_dataset_argument, configure_logging
from mocat_mlops.api.scoring import Model
from mocat_mlops.data.loaders.anndata_objects import LayerSelection
from mocat_mlops.data.tables.formats import InMemoryTable
from mocat_mlops.environment import configure_process
from mocat_mlops.errors import MocatError
from mocat_mlops.files import expand_path
from mocat_mlops.reports.document.directory import find_output_problem
from mocat_mlops.scoring.predict import ScoringOptions
from mocat_mlops.settings import defaults


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate`.

    Attributes
    ----------
    metrics : pandas.DataFrame
        The table `metrics.csv`, with a row for each `model` and `cohort`. With several cohorts,
        each model also has a row whose cohort is `"pooled"`.
    omics_verdict : str or None
        Whether the first model's omics beat the clinical variables, across the cohorts: `"adds"`,
        `"inconclusive"` or `"harms"`. It is None if that could not be tested. For several
        outcomes it is the verdict that the conclusive ones share, and `metrics` has each.
    conclusion : Sequence[str]
        The paragraphs of the report's conclusion.
    report : str
        The path of the HTML report, or its URL on a tracking server.

    Examples
    --------
    ```python
    evaluation = evaluate("registry:/mocat/prod", ["lab2", "lab3"])
    print(evaluation.metrics.query("cohort == 'pooled'"))
    ```
    """

    metrics: pd.DataFrame
    omics_verdict: str | None
    conclusion: Sequence[str]
    report: str


@configure_process()
def evaluate(
    models: Model | str | Path | Sequence[Model | str | Path],
    cohorts: str | Path | Sequence[str | Path] | Views,
    labels: BySample | None = None,
    *,
    numeric: pd.DataFrame | BySample | Sequence[str] | None = None,
    time: BySample | None = None,
    event: BySample | None = None,
    entry: BySample | None = None,
    time_unit: str | None = None,
    groups: BySample | None = None,
    layer: LayerSelection = None,
    horizons: Sequence[float] = (),
    compare: str | Path | pd.DataFrame | Sequence[str | Path | pd.DataFrame] = (),
    align: bool = False,
    coverage: float = defaults.COVERAGE,
    force: bool = False,
    device: str = "auto",
    output: str | Path | None = None,
) -> Evaluation:
    """Validate models on labelled cohorts, and pool several cohorts by meta-analysis.

    This is the Python equivalent of `mocat evaluate`. Each model is compared with the clinical
    model of its training, if that has one. Patients that a model has seen are excluded.

    Parameters
    ----------
    models
        One or several models, URIs or bundle paths. The conclusion is about the first.
    cohorts
        One or several cohort directories, manifests or catalogue names. A manifest that lists
        `cohorts` stands for each of them. Alternatively, the views of one cohort in memory, in any
        form that `train` takes, with its outcomes in the arguments from `labels` to `groups`.
    labels
        The class of each sample, keyed by sample ID.
    numeric
        A numeric outcome, or several as a DataFrame of shape (samples, outcomes).
    time
        The time to the event or to censoring.
    event
        Whether the event was observed, as opposed to censored. Required with `time`.
    entry
        The time of delayed entry, on the scale of `time`.
    time_unit
        The unit of `time`, such as `"days"` or `"months"`.
    groups
        The group of each sample, usually its patient.
    layer
        The AnnData layer to read: one name for every view that has it, or a dict of names by view.
    horizons
        The times at which to test survival predictions, in the first model's time unit.
    compare
        One or several published scores, each a file or a DataFrame with the columns `feature` and
        `coefficient`, or `sample` and `score`. They are never refitted.
    align
        Whether to adapt the models to each cohort without its labels, for this evaluation only.
    coverage
        The target coverage of the prediction sets or intervals, from 0.5 to below 1.
    force
        Whether to test even with most of a view or of a signature unmatched.
    device
        Where to score: `"cpu"`, `"cuda"` or `"auto"`.
    output
        A directory for a copy of the report and its files, or a `.csv` file for `metrics`.

    Returns
    -------
    Evaluation
        The metrics, the verdict on the omics, the conclusion and the report.

    Raises
    ------
    MocatError
        If the arguments are invalid or inconsistent, the models have different outcomes, or any
        cohort cannot be read or scored.

    Examples
    --------
    ```python
    from mocat_mlops import evaluate

    evaluation = evaluate("registry:/mocat/prod", ["lab2", "lab3"], compare="signature.csv")
    print(evaluation.omics_verdict)
    ```
    """
    from mocat_mlops.evaluation.added_value import combine_omics_verdicts
    from mocat_mlops.jobs import evaluate as job
    from mocat_mlops.jobs.validation.cohort import ValidationOptions

    cohort_list = _to_list(cohorts)
    if not (_to_list(models) and cohort_list):
        raise MocatError("`models` and `cohorts` must not be empty.")
    output_path = expand_path(output) if output else None
    if output_path and (problem := find_output_problem(output_path)):
        raise MocatError(f"Invalid `output`: {problem}")
    scoring_options = ScoringOptions(coverage, force=force)
    options = ValidationOptions(scoring_options, np.ravel(horizons).tolist(), align)
    opened = [item if isinstance(item, Model) else Model(item, device) for item in _to_list(models)]
    columns = {
        "label": labels,
        "number": numeric,
        "time": time,
        "event": event,
        "entry": entry,
        "group": groups,
    }
    if len(cohort_list) > 1 and not all(isinstance(item, str | Path) for item in cohort_list):
        raise MocatError("Give several `cohorts` as paths. Views in memory are one cohort.")
    score_sources = [
        InMemoryTable(score, f"score {number}")
        if isinstance(score, pd.DataFrame)
        else expand_path(score)
        for number, score in enumerate(_to_list(compare), 1)
    ]
    with configure_logging():
        datasets = [
            build_dataset_argument(cohort, columns, time_unit, layer, opened[0].info.schema)
            for cohort in cohort_list
        ]
        label_by_path = {model._path: model.name for model in opened}
        study, report, report_location = job.evaluate_models(
            label_by_path, datasets, score_sources, options, device, output_path
        )
    verdict = combine_omics_verdicts(study.omics_verdicts)
    return Evaluation(
        pd.DataFrame(study.metric_rows),
        verdict.value if verdict else None,
        report.conclusion,
        report_location,
    )


def _to_list(argument: Any) -> list[Any]:
    return list(argument) if isinstance(argument, list | tuple) else [argument]
