"""`Model`: scoring with a registered model or a bundle."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from mocat_mlops.api.arguments import (
    Views,
    build_view_specs,
    check_layer,
    configure_logging,
    wrap_dataframe,
)
from mocat_mlops.bundle.session import Bundle
from mocat_mlops.data.core.sample_matrix import concatenate_blocks
from mocat_mlops.data.core.schema import Schema
from mocat_mlops.data.loaders.aligned_views import read_aligned_views
from mocat_mlops.data.loaders.anndata_objects import LayerSelection, with_layers
from mocat_mlops.data.loaders.model_input import read_rows
from mocat_mlops.data.loaders.view_discovery import discover_file_views
from mocat_mlops.data.manifest.models import Manifest
from mocat_mlops.data.tables.anndata import is_anndata_source
from mocat_mlops.data.tables.formats import InMemoryTable
from mocat_mlops.environment import TELEMETRY_OPT_OUT, override_environment
from mocat_mlops.errors import MocatError
from mocat_mlops.files import expand_path
from mocat_mlops.scoring.explain import CONTRIBUTION_PREFIX
from mocat_mlops.scoring.predict import ScoringOptions, predict
from mocat_mlops.settings import defaults
from mocat_mlops.tracking.resolve import find_bundle

if TYPE_CHECKING:
    from sklearn.pipeline import Pipeline


class Model:
    """A trained model, loaded from the registry or from a bundle file.

    Parameters
    ----------
    uri
        `registry:/NAME/ALIAS`, `registry:/NAME/VERSION`, `models:/NAME@ALIAS` or the path of a
        bundle, as for `mocat-score --model`. An alias is resolved once, at construction.
    device
        `"cpu"`, `"cuda"` or `"auto"`. `"auto"` starts on the CPU, and switches to CUDA if that
        works and the input is large enough to benefit.

    Attributes
    ----------
    name : str
        `NAME/VERSION` for a registered version, or the file name of a bundle.
    info : BundleInfo
        The bundle's metadata. For example, `info.views` lists the features of each view, and
        `info.metrics` has the metrics from training.

    Raises
    ------
    MocatError
        If `uri` does not identify a model, the bundle is damaged, or `device` is unknown or
        unavailable.

    Examples
    --------
    ```python
    from mocat_mlops import Model

    model = Model("registry:/mocat/prod")
    predictions = model.predict("new_patients.csv")
    ```
    """

    @override_environment(TELEMETRY_OPT_OUT)
    def __init__(self, uri: str | Path = defaults.MODEL_URI, device: str = "auto") -> None:
        if device not in defaults.DEVICES:
            raise MocatError(
                f"device must be one of {', '.join(defaults.DEVICES)}; got {device!r}."
            )
        self._path, self.name = find_bundle(str(uri))
        self._bundle = Bundle(self._path, device)
        self.info = self._bundle.info
        # By `force`. A schema caches its name indices, which take as long to build as one score.
        self._input_schemas = {
            force: ScoringOptions(force=force).build_input_schema(self._bundle)
            for force in (False, True)
        }

    def predict(
        self,
        data: pd.DataFrame | Views | str | Path,
        *,
        coverage: float = defaults.COVERAGE,
        horizons: Sequence[float] = (),
        explain: bool = False,
        force: bool = False,
        layer: LayerSelection = None,
    ) -> pd.DataFrame:
        """Score samples, and return the table that `mocat-score` writes.

        Features are matched by name, so their order does not matter.

        Parameters
        ----------
        data
            The raw feature values, as one of: a DataFrame of shape (samples, features) with
            `view:feature` columns; a dict with a DataFrame or AnnData for each view; AnnData;
            MuData; or the path of a table, a cohort directory or a manifest.
        coverage
            The probability that a prediction set or an interval contains the true value, from 0.5
            to below 1.
        horizons
            For a survival model, further times at which to predict the probability of survival,
            in the time unit of training.
        explain
            Whether to add each view's contribution to the prediction, and the top features.
        force
            Whether to score, with warnings, a view that fails the input checks or is mostly
            unmatched.
        layer
            The AnnData layer to read: one name, or a dict of names by view. The default is the
            layer that the model was trained on.

        Returns
        -------
        pandas.DataFrame
            One row for each sample, indexed by `sample`. The columns depend on the outcome:
            `prediction`, `p_<class>` and `prediction_set` for classes; `predicted_<name>`,
            `low_<name>` and `high_<name>` for a number; `risk`, `median_survival` and
            `survival_<t>` for survival. `warnings` and `model` are always present.

        Raises
        ------
        MocatError
            If an argument is invalid, `data` cannot be read, or it does not match the model.

        Examples
        --------
        ```python
        predictions = model.predict({"rna": rna, "meth": methylation}, coverage=0.95)
        print(predictions[["prediction", "prediction_set"]])
        ```
        """
        options = ScoringOptions(coverage, explain, force, tuple(np.ravel(horizons).tolist()))
        schema = self._input_schemas[bool(force)]
        check_layer(layer, data)
        with configure_logging():
            if isinstance(data, str | Path):
                rows = read_rows(expand_path(data), schema)
            elif is_anndata_source(data) or isinstance(data, Mapping):
                source = InMemoryTable(data, "The data")
                view_specs = (
                    build_view_specs(data)
                    if isinstance(data, Mapping)
                    else discover_file_views(source, schema)
                )
                manifest = Manifest(name="The data", views=with_layers(view_specs, layer))
                rows = iter([read_aligned_views(manifest, schema)])
            else:
                rows = read_rows(wrap_dataframe(data, "The DataFrame"), schema)
            table, _, outcome = predict(self._bundle, rows, self.name, options)
        # pandas cannot infer the dtype of a column that is all None, such as unreached medians.
        float_columns = {
            column: np.array(cells, float)
            for column, cells in table.items()
            if outcome.output_columns.get(column) is float or column.startswith(CONTRIBUTION_PREFIX)
        }
        index = pd.Index(table.pop("sample"), name="sample")
        return pd.DataFrame(table | float_columns, index, copy=False)

    @override_environment(TELEMETRY_OPT_OUT)
    def pipeline(self) -> Pipeline:
        """Return the fitted model as a scikit-learn pipeline.

        Returns
        -------
        sklearn.pipeline.Pipeline
            A reader, the fitted preprocessor and the fitted estimator. The reader matches a
            DataFrame's columns by name, as `predict` does. An array must have shape (samples,
            features), with the model's column order and category codes.

        Raises
        ------
        MocatError
            If the estimator cannot be restored from the bundle.

        Examples
        --------
        ```python
        probabilities = model.pipeline().predict_proba(patients)  # shape (samples, classes)
        ```
        """
        from sklearn.preprocessing import FunctionTransformer

        from mocat_mlops.export.pipeline_loader import load_pipeline

        pipeline = load_pipeline(self._path, self.info)
        reader = FunctionTransformer(partial(_to_feature_matrix, self.info.schema))
        pipeline.steps.insert(0, ("reader", reader))
        return pipeline

    @override_environment(TELEMETRY_OPT_OUT)
    def formula(self) -> pd.DataFrame:
        """Return the coefficients of a linear model or a panel.

        Returns
        -------
        pandas.DataFrame
            The table that `mocat models export` writes to a CSV file. It has one row for each
            term, with its preprocessing constants and its `coefficient_*` columns.

        Raises
        ------
        MocatError
            If the model cannot be written as a linear formula.

        Examples
        --------
        ```python
        coefficients = Model("registry:/mocat-linear/prod").formula()
        ```
        """
        from mocat_mlops.export.formula import build_formula_table

        return pd.DataFrame(build_formula_table(self._path, self.info))

    @override_environment(TELEMETRY_OPT_OUT)
    def package(self, directory: str | Path) -> Path:
        """Write what a partner needs to score with this model, as `mocat models package` does.

        If the model holds its training patients' values, so does the package. A warning is then
        logged, and the card opens with one.

        Parameters
        ----------
        directory
            Where to write `model.onnx`, `README.md`, `input_template.csv`, `requirements.txt` and
            `score.pyz`. It is created if necessary, and an earlier package in it is replaced.

        Returns
        -------
        pathlib.Path
            The directory.

        Raises
        ------
        MocatError
            If a file that is not part of an earlier package would be overwritten.

        Examples
        --------
        ```python
        Model("registry:/mocat/prod").package("for_partner")
        ```
        """
        from mocat_mlops.jobs.package import write_package

        output_directory = expand_path(directory)
        with configure_logging():
            write_package(self._path, self.name, output_directory)
        return output_directory

    def __repr__(self) -> str:
        return f"Model('{self.name}')"


def _to_feature_matrix(schema: Schema, X: Any) -> Any:
    """Match a DataFrame's columns to `schema`. An array, which has no names, is unchanged."""
    if not isinstance(X, pd.DataFrame):
        return X
    blocks = read_rows(wrap_dataframe(X, "The DataFrame"), schema)
    return concatenate_blocks(blocks, "The DataFrame").values
