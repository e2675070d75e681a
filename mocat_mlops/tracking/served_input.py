"""Recovering a served model's original input, from before MLflow enforced the signature.

MLflow keeps only the columns that the signature names, so a misnamed view would count as absent.
If the signature has no inputs, as for a wide model, MLflow keeps every column, but parses the ID
007 in a CSV as 7. It has no hook between receiving and converting the input. The input is therefore
read from MLflow's frames on the call stack, which does not affect other models in the process.
"""

import inspect
import re
import sys
import traceback
from typing import Any

import numpy as np
import pandas as pd
from mlflow.pyfunc import PyFuncModel

from mocat_mlops.data.core.schema import Schema
from mocat_mlops.data.files.streams import InMemoryFile
from mocat_mlops.data.tables.formats import InMemoryTable, Source
from mocat_mlops.errors import MocatError

INPUT_TITLE = "The input"
SCORING_SERVER_MODULE = "mlflow.pyfunc.scoring_server"
INCOMPATIBLE_MLFLOW_MESSAGE = (
    "Cannot see the input as it was sent, as MLflow is not as expected: {}. Use load_model or"
    " `mlflow models serve`, with the MLflow in the model's requirements.txt."
)


def recover_original_input(enforced_input: object, schema: Schema, loader_module: str) -> Source:
    """Return the input that the caller passed to MLflow, as a table source.

    `enforced_input` is what MLflow passed to the model. It is used only if the nearest
    `PyFuncModel` was not loaded by `loader_module`, which means that another model wraps this one.
    """
    predict_locals = _get_caller_locals(PyFuncModel, "predict", "self", "data")
    if not predict_locals:
        raise MocatError(
            INCOMPATIBLE_MLFLOW_MESSAGE.format("the model was not reached by PyFuncModel.predict")
        )
    if predict_locals["self"].loader_module != loader_module:
        return InMemoryTable(_to_dataframe(enforced_input), INPUT_TITLE)
    original_input = predict_locals["data"]
    server_module = sys.modules.get(SCORING_SERVER_MODULE)
    request_locals: dict[str, Any] = {}
    if server_module:
        request_locals = _get_caller_locals(server_module, "invocations", "data", "csv_input")
    dataframe = _to_dataframe(original_input)
    is_csv_request = request_locals.get("data") is original_input and "csv_input" in request_locals
    # Rows without IDs are identified by their index, which only the DataFrame has.
    if is_csv_request and _can_have_id_column(dataframe, schema):
        return InMemoryFile(request_locals["csv_input"].getvalue().encode(), INPUT_TITLE)
    _reject_duplicate_columns(dataframe, schema)
    return InMemoryTable(dataframe, INPUT_TITLE)


def _to_dataframe(model_input: Any) -> pd.DataFrame:
    if isinstance(model_input, pd.DataFrame):
        return model_input
    try:
        # A dict of scalars is one row.
        if isinstance(model_input, dict) and not any(map(np.ndim, model_input.values())):
            model_input = {name: np.ravel(cell) for name, cell in model_input.items()}
        return pd.DataFrame(model_input)
    except (TypeError, ValueError) as error:
        raise MocatError(f"{INPUT_TITLE} is not a table ({error}).") from error


def _get_caller_locals(namespace: object, function_name: str, *local_names: str) -> dict[str, Any]:
    """Return the locals of the nearest frame of a function in `namespace`, a class or module.

    The result is empty if the function is not on the call stack. Raise MocatError if the function
    does not exist, or lacks one of `local_names`.
    """
    code = None
    if hasattr(namespace, function_name):
        code = inspect.unwrap(getattr(namespace, function_name)).__code__
    if not code or not set(local_names) <= set(code.co_varnames):
        reason = f"it has no {function_name} with {' and '.join(local_names)}"
        raise MocatError(INCOMPATIBLE_MLFLOW_MESSAGE.format(reason))
    for stack_frame, _ in traceback.walk_stack(inspect.currentframe()):
        if stack_frame.f_code is code:
            return dict(stack_frame.f_locals)
    return {}


def _can_have_id_column(dataframe: pd.DataFrame, schema: Schema) -> bool:
    first_column = dataframe.columns[0]
    # A `view:feature` column may be absent from the schema, as most are from a panel's.
    starts_with_feature = first_column in schema or ":" in first_column.replace("Unnamed:", "")
    return not starts_with_feature or "sample" in map(str.lower, dataframe.columns)


def _reject_duplicate_columns(dataframe: pd.DataFrame, schema: Schema) -> None:
    """Raise MocatError for a duplicate feature column, which pandas.read_csv renames NAME.1."""
    columns = set(map(str, dataframe.columns.tolist()))
    for column in sorted(columns.difference(schema.columns, *schema.views.values())):
        base_name = re.sub(r"\.\d+$", "", column)
        if base_name != column and base_name in columns and base_name in schema:
            raise MocatError(
                f"{INPUT_TITLE}: two columns hold '{base_name}', one as '{column}'. Keep one."
            )
