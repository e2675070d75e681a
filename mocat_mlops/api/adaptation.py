"""`adapt`: adapting a registered model to another lab's cohort."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from mocat_mlops.api.arguments import (
    BySample,
    Views,
    build_dataset_argument,
    configure_logging,
)
from mocat_mlops.api.metrics import build_metrics_table
from mocat_mlops.api.scoring import Model
from mocat_mlops.data.core.acceptance import parse_accept_argument
from mocat_mlops.data.loaders.anndata_objects import (
    LayerSelection,
)
from mocat_mlops.environment import configure_process
from mocat_mlops.settings import defaults


@dataclass(frozen=True)
class Adaptation:
    """The result of `adapt`.

    Attributes
    ----------
    model : Model
        The adapted model, as a newly registered version.
    metrics : pandas.DataFrame
        The metrics on the labelled patients; empty if there are none. The index is (`metric`,
        `model`), where `model` is `"before"` or `"after"`. The columns are `value`, and `low` and
        `high` for its 95% interval, if it has one.
    conclusion : Sequence[str]
        The paragraphs of the report's conclusion.
    report : str
        The path of the HTML report, or its URL on a tracking server.

    Examples
    --------
    ```python
    adaptation = adapt("registry:/mocat/prod", "other_lab", name="mocat-lab2")
    print(adaptation.metrics)
    ```
    """

    model: Model
    metrics: pd.DataFrame
    conclusion: Sequence[str]
    report: str


@configure_process()
def adapt(
    model: Model | str | Path,
    views: pd.DataFrame | Views | str | Path,
    labels: BySample | None = None,
    *,
    name: str,
    numeric: pd.DataFrame | BySample | Sequence[str] | None = None,
    time: BySample | None = None,
    event: BySample | None = None,
    entry: BySample | None = None,
    time_unit: str | None = None,
    groups: BySample | None = None,
    layer: LayerSelection = None,
    no_labels: bool = False,
    prevalence: float | Mapping[str, float] | str | None = None,
    accept: str | Sequence[str] = (),
    seed: int = defaults.SEED,
) -> Adaptation:
    """Adapt a model to another lab's cohort, and register the result.

    This is the Python equivalent of `mocat adapt`. A view is aligned if no mix of patients explains
    its shift. With outcomes, the model is also recalibrated, and fine-tuned if cross-validation
    shows a gain. The outcomes have the same forms as in `train`, but any patient may lack them.

    Parameters
    ----------
    model
        The parent model, or its URI or bundle path. It is not modified.
    views
        The new cohort, in any form that `train` takes. Without outcome arguments, it may also be
        in any form that `Model.predict` takes.
    labels
        The class of each labelled sample, keyed by sample ID.
    name
        The name to register the adapted model under.
    numeric
        A numeric outcome, or several as a DataFrame of shape (samples, outcomes).
    time
        The time to the event or to censoring.
    event
        Whether the event was observed, as opposed to censored. Required with `time`.
    entry
        For delayed entry, the time from which each patient was observed, on the scale of `time`.
    time_unit
        The unit of `time`, such as `"days"` or `"months"`.
    groups
        The group of each sample, usually its patient. A group stays in one fold. This requires an
        outcome.
    layer
        The AnnData layer to read: one name for every view that has it, or a dict of names by view.
    no_labels
        Whether to ignore the cohort's outcomes, and only align its views.
    prevalence
        For a cohort without labels, its class distribution: the fraction of the positive class, a
        dict of fractions by class, or `"training"` if it is that of the training cohort. It is
        required if a shift cannot otherwise be separated from the mix of patients.
    accept
        The names of data-quality findings that should not stop the adaptation, as under a
        manifest's `accept` key.
    seed
        The random seed of the cross-validation folds.

    Returns
    -------
    Adaptation
        The adapted model, its metrics before and after, the conclusion and the report.

    Raises
    ------
    MocatError
        If the arguments are invalid or inconsistent, the cohort cannot be read or does not match
        the model, `name` belongs to another task, or the MLflow store cannot be used.

    Examples
    --------
    ```python
    from mocat_mlops import adapt

    views = {"rna": rna, "meth": methylation}
    adaptation = adapt("registry:/mocat/prod", views, labels, name="mocat-lab2")
    predictions = adaptation.model.predict(views)
    ```
    """
    from mocat_mlops.jobs import adapt as job

    columns = {
        "label": labels,
        "number": numeric,
        "time": time,
        "event": event,
        "entry": entry,
        "group": groups,
    }
    parent = model if isinstance(model, Model) else Model(model, "cpu")
    with configure_logging():
        source = build_dataset_argument(views, columns, time_unit, layer, parent.info.schema)
        adaptation = job.adapt_model(
            parent._path,
            parent.name,
            source,
            name,
            not no_labels,
            seed,
            prevalence=prevalence,
            accept=parse_accept_argument(accept),
        )
    assessments = {title.lower(): scores for title, scores in adaptation.assessments.items()}
    return Adaptation(
        Model(f"registry:/{adaptation.version}", device="cpu"),
        build_metrics_table(assessments),
        adaptation.report.conclusion,
        adaptation.report_location,
    )
