"""The table of metrics that the API's results hold."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import pandas as pd

if TYPE_CHECKING:
    from mocat_mlops.evaluation.assessment import Assessment


def build_metrics_table(assessments: Mapping[str, Assessment]) -> pd.DataFrame:
    """Return `value`, `low` and `high` by (`metric`, `model`). A diagnostic has no bounds."""
    rows = []
    for title, assessment in assessments.items():
        diagnostics = {name: (value, None, None) for name, value in assessment.diagnostics.items()}
        estimates = {**assessment.estimates, **diagnostics}
        rows += [(title, metric, *estimate) for metric, estimate in estimates.items()]
    table = pd.DataFrame(rows, columns=["model", "metric", "value", "low", "high"])
    return table.set_index(["metric", "model"]).sort_index()
