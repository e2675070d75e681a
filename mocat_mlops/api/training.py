"""`train`: training and registering models from DataFrames or files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mocat_mlops.api.arguments import (
    BySample,
    Views,
    build_view_specs,
    check_layer,
    check_time_unit,
    configure_logging,
)
from mocat_mlops.api.metrics import build_metrics_table
from mocat_mlops.api.scoring import Model
from mocat_mlops.data.core.acceptance import parse_accept_argument
from mocat_mlops.data.loaders.anndata_objects import (
    LayerSelection,
    resolve_obs_columns,
    to_views,
    with_layers,
)
from mocat_mlops.data.manifest.models import Manifest
from mocat_mlops.environment import configure_process
from mocat_mlops.errors import MocatError
from mocat_mlops.files import expand_path
from mocat_mlops.settings import defaults


@dataclass(frozen=True)
class Training:
    """The result of `train`.

    Attributes
    ----------
    models : Mapping[str, Model]
        The newly registered versions, under the keys `"mocat"`, `"mmn"`, `"ensemble"`, `"linear"`,
        `"clinical"` if there is a clinical view, and `"panel"` if one was requested.
    metrics : pandas.DataFrame
        The metrics on the test samples, or from cross-validation if none were held out. The index
        is (`metric`, `model`), where `model` is a display title. The columns are `value`, and `low`
        and `high` for its 95% interval, if it has one.
    split : pandas.Series
        `"train"` or `"test"` for each sample, indexed by sample ID.
    report : str
        The path of the HTML report, or its URL on a tracking server.
    predictions : pandas.DataFrame
        The table that `--predictions` writes, with a row for each `sample` and registered `model`.
        `split` is `"out of fold"` or `"test"`. The `observed_*` columns have the labels, and the
        others are those of `Model.predict`.

    Examples
    --------
    ```python
    training = train("demo", trials=4)
    print(training.metrics.loc["auc"])
    linear_model = training.models["linear"]
    ```
    """

    models: Mapping[str, Model]
    metrics: pd.DataFrame
    split: pd.Series
    report: str
    predictions: pd.DataFrame

    @property
    def model(self) -> Model:
        """The MOCAT model, `models["mocat"]`."""
        return self.models["mocat"]


@configure_process()
def train(
    views: Views | str | Path,
    labels: BySample | None = None,
    *,
    numeric: pd.DataFrame | BySample | Sequence[str] | None = None,
    time: BySample | None = None,
    event: BySample | None = None,
    entry: BySample | None = None,
    time_unit: str | None = None,
    groups: BySample | None = None,
    sites: BySample | None = None,
    split: BySample | None = None,
    layer: LayerSelection = None,
    accept: str | Sequence[str] = (),
    holdout: float | None = None,
    name: str | None = None,
    positive: str | None = None,
    panel: int | None = None,
    sensitivity: float | None = None,
    horizons: float | Sequence[float] = (),
    shared_with: Views | str | Path | None = None,
    predictions: str | Path | None = None,
    trials: int = defaults.TRIAL_COUNT,
    seed: int = defaults.SEED,
    settings: Mapping[str, Any] | None = None,
    preset: str = defaults.PRESET,
    device: str = "auto",
    jobs: int = 0,
    scheduler: str | None = None,
) -> Training:
    """Tune, evaluate and register MOCAT, the fused network, a linear model and their ensemble.

    This is the Python equivalent of `mocat train`. In-memory views need at least one outcome:
    `labels`, `numeric`, or `time` with `event`. The outcomes, `groups`, `sites` and `split` are
    each a Series of shape (samples,) or a dict, keyed by the same sample IDs as the views. If
    `views` is or contains AnnData or MuData, they may instead name columns of `obs`.

    Parameters
    ----------
    views
        A dict with a DataFrame or AnnData for each view; AnnData; or MuData. A DataFrame has shape
        (samples, features) or its transpose, and its columns of dtype `category` are categorical.
        Alternatively, a catalogue name, a cohort directory or a manifest's path, as for
        `--dataset`, which supplies its own outcomes, groups, sites and split.
    labels
        The class of each sample.
    numeric
        A numeric outcome, or several as a DataFrame of shape (samples, outcomes) or as a list of
        `obs` columns.
    time
        The time to the event or to censoring. It may also be a dict of two Series: dates under
        `"start"` and `"end"`, or times under `"event"` and `"censored"`.
    event
        Whether the event was observed, as opposed to censored. Required with `time`.
    entry
        For delayed entry, the time from which each patient was observed, on the scale of `time`:
        0 for no delay. If `time` is dates, it may be a date too.
    time_unit
        The unit of `time`, such as `"days"` or `"months"`.
    groups
        The group of each sample, usually its patient. A group stays on one side of every split.
    sites
        The hospital or lab of each sample, for leave-site-out validation and site correction.
    split
        `"train"` or `"test"` for each sample. It cannot be combined with `holdout`.
    layer
        The AnnData layer to read: one name for every view that has it, or a dict of names by view.
    accept
        The names of data-quality findings that should not stop the training, as under a
        manifest's `accept` key.
    holdout
        The fraction of the patients to hold out for testing. By default the cohort's predefined
        split is used. With none, every patient is used for training and the metrics are
        cross-validated.
    name
        The models are registered as `NAME`, `NAME-mmn`, `NAME-ensemble`, `NAME-linear` and, with a
        clinical view, `NAME-clinical`. The default is `"mocat"`, with the cohort's name appended if
        that name belongs to another task or the data is synthetic.
    positive
        The positive class of a binary outcome.
    panel
        If given, also register `NAME-panel`, a linear model of at most this many features.
    sensitivity
        If given, set the decision threshold to detect this fraction of the positive class.
    horizons
        For survival, the times at which the AUC, the Brier score and calibration are reported. By
        default they are 1, 3 and 5 years, as far as the follow-up supports them.
    shared_with
        Another cohort, in any form that `views` takes. Only the features that it also has are
        used for training. Only its feature names are read.
    predictions
        The path of a file to which each patient's out-of-fold or test predictions are written.
    trials
        The number of hyperparameter search trials for each model.
    seed
        The seed of every random choice.
    settings
        Fixed values or search ranges by setting name, as for `--set`. An example is
        `{"transform.meth": "m_value", "k": "5..40"}`.
    preset
        MOCAT's size: `"small"`, or `"paper"` for the published architecture, which is slow.
    device
        Where to train MOCAT: `"cpu"`, `"cuda"`, or `"auto"` for CUDA in a large search.
    jobs
        The number of concurrent fits, or 0 to use every core.
    scheduler
        The address of a Dask scheduler whose workers run the fits. The cohort is sent to them.

    Returns
    -------
    Training
        The registered models, their metrics and predictions, the split and the report.

    Raises
    ------
    MocatError
        If the arguments are invalid or inconsistent, the data cannot be read or fails a check,
        `name` belongs to another task, or the MLflow store cannot be used.

    Examples
    --------
    ```python
    import pandas as pd

    from mocat_mlops import train

    views = {name: pd.read_csv(f"{name}.csv", index_col="sample") for name in ("rna", "meth")}
    labels = pd.read_csv("labels.csv", index_col="sample")["label"]
    training = train(views, labels, name="notebook", trials=4)
    print(training.metrics.loc["auc"])
    ```
    """
    from mocat_mlops.data.loaders.cohort_loader import open_cohort
    from mocat_mlops.data.split import choose_split
    from mocat_mlops.jobs import train as job
    from mocat_mlops.jobs.common import shared_features
    from mocat_mlops.jobs.common.label_series import build_label_spec
    from mocat_mlops.jobs.common.overrides import build_search_spaces
    from mocat_mlops.settings.options import TrainingOptions

    outcomes = {"label": labels, "number": numeric, "time": time, "event": event}
    columns = outcomes | {"entry": entry, "group": groups, "site": sites, "split": split}
    column_by_role = {role: column for role, column in columns.items() if column is not None}
    # A dataset's name or path supplies every column itself. In-memory views need an outcome.
    if isinstance(views, str | Path):
        are_columns_valid = not column_by_role
    else:
        are_columns_valid = bool(column_by_role.keys() & outcomes)
    if not are_columns_valid:
        raise MocatError(
            "Give a dict of DataFrames with labels, numeric, or time and event; or a dataset's name"
            " or path alone."
        )
    if (time is None) != (event is None):
        raise MocatError("Survival needs both time and event.")
    if split is not None and holdout is not None:
        raise MocatError("Give holdout or split, not both.")
    check_layer(layer, views)
    check_time_unit(time_unit, time)
    options = TrainingOptions(
        name,
        trials,
        seed,
        device,
        jobs,
        None if positive is None else str(positive),
        scheduler,
        panel=panel or 0,
        sensitivity=sensitivity or 0.0,
        predictions=expand_path(predictions) if predictions else None,
        horizons=np.ravel(horizons).tolist(),
    )
    with configure_logging():
        if isinstance(views, str | Path):
            cohort = open_cohort(str(views), accept=parse_accept_argument(accept))
        else:
            view_specs = with_layers(build_view_specs(to_views(views)), layer)
            label_spec = build_label_spec(resolve_obs_columns(column_by_role, views), time_unit)
            manifest = Manifest(name=name or "dataframes", views=view_specs, labels=label_spec)
            cohort = open_cohort(manifest, accept=parse_accept_argument(accept))
        if isinstance(shared_with, str | Path | None):
            cohort = shared_features.restrict_to_shared_features(cohort, shared_with)
        else:
            other_view_specs = build_view_specs(to_views(shared_with))
            other_manifest = Manifest(name="the other cohort", views=other_view_specs)
            cohort = shared_features.restrict_to_shared_features(cohort, other_manifest)
        data_split = choose_split(cohort, seed, holdout)
        assignments = [f"{key}={value}" for key, value in (settings or {}).items()]
        spaces = build_search_spaces(cohort, preset, None, assignments)
        summary = job.train_cohort(cohort, data_split, spaces, options, return_predictions=True)
    results = summary.results
    assessments = {results.titles[key]: scores for key, scores in results.assessments.items()}
    models = [Model(f"registry:/{version}", device="cpu") for version in summary.versions.values()]
    # The first model is MOCAT, registered as NAME. Each other one is registered as NAME-<key>.
    key_offset = len(models[0].info.name) + 1
    return Training(
        models={model.info.name[key_offset:] or "mocat": model for model in models},
        metrics=build_metrics_table(assessments),
        split=pd.Series(data_split.to_assignments(cohort), name="split").rename_axis("sample"),
        report=summary.report_location,
        predictions=pd.DataFrame(summary.predictions),
    )
