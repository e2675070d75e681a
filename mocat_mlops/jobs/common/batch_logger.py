"""Logging a scored batch as a run. It records aggregates only, and no value of one patient."""

import math
from collections.abc import Mapping

from mocat_mlops.scoring.predict import Predictions, ScoringOptions
from mocat_mlops.tracking.runs import open_root_run
from mocat_mlops.tracking.store import open_store


def log_batch(model: str, predictions: Predictions, request: ScoringOptions) -> str:
    """Log the counts and the drift of a scored batch, and return the run's id."""
    warnings = predictions.table["warnings"]
    counts = {"rows": len(warnings), "rows_with_warnings": sum(map(bool, warnings))}
    params = {"model": model, "coverage": request.coverage, "force": request.force}
    with open_store() as store, open_root_run(store, f"score {model}", params, "scoring") as run:
        summary = predictions.outcome.summarise_batch(predictions.table)
        run.log_batch(metrics=counts | summary | flatten_drift_metrics(predictions.drift))
    return run.id


def flatten_drift_metrics(drift: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
    """Return the finite metrics of each view in `drift`, named `drift_METRIC.VIEW`."""
    return {
        f"drift_{name}.{view}": value
        for view, view_metrics in drift.items()
        for name, value in view_metrics.items()
        if math.isfinite(value)
    }
