"""A bundle's MLflow pyfunc interface. Stored models name this module, so it must never move."""

from pathlib import Path
from typing import Any

import pandas as pd
from mlflow.exceptions import MlflowException

from mocat_mlops.bundle.session import Bundle
from mocat_mlops.data.loaders.model_input import read_rows
from mocat_mlops.errors import MocatError
from mocat_mlops.scoring.predict import ScoringOptions, predict
from mocat_mlops.tracking.location import VERSION_FILE
from mocat_mlops.tracking.served_input import recover_original_input


class BundleModel:
    """A pyfunc model that gives the same table for a DataFrame as `mocat-score` for a file."""

    def __init__(self, path: Path) -> None:
        self.bundle = Bundle(path)
        version_file = path.parents[1] / VERSION_FILE
        self.label = (
            version_file.read_text("utf-8") if version_file.is_file() else self.bundle.info.name
        )

    def predict(
        self, model_input: pd.DataFrame, params: dict[str, Any] | None = None
    ) -> pd.DataFrame:
        """Return a row for each row of `model_input`. `params` holds `ScoringOptions` fields."""
        try:
            options = ScoringOptions(**params or {})
            table = pd.DataFrame(self._score_dataframe(model_input, options))
        except MocatError as error:
            # `mlflow models serve` forwards the message of no other exception type to its client.
            raise MlflowException.invalid_parameter_value(str(error)) from error
        # Replace NaN with None, as NaN would be served as invalid JSON.
        for name in table.columns[table.isna().any()]:
            table[name] = table[name].astype(object).where(table[name].notna(), None)
        return table

    def _score_dataframe(
        self, model_input: pd.DataFrame, options: ScoringOptions
    ) -> dict[str, list[Any]]:
        schema = options.build_input_schema(self.bundle)
        source = recover_original_input(model_input, schema, __name__)
        return predict(self.bundle, read_rows(source, schema), self.label, options).table


def _load_pyfunc(path: str) -> BundleModel:
    return BundleModel(Path(path))
