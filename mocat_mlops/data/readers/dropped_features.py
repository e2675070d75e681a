"""Applying a view's `drop_features` key."""

import numpy as np

from mocat_mlops.data.core.cohort import View
from mocat_mlops.data.core.ledger import record_exclusion
from mocat_mlops.data.core.name_matching import NameIndex
from mocat_mlops.data.core.schema import Schema
from mocat_mlops.data.manifest.models import ViewSpec
from mocat_mlops.errors import MocatError, format_suggestion


def drop_features(view: View, spec: ViewSpec) -> View:
    """Return `view` without the features that `spec.drop_features` names."""
    if not spec.drop_features:
        return view
    feature_names = NameIndex(view.features)
    dropped_names = set()
    for name in spec.drop_features:
        if (feature := feature_names.find_name(name)) is None:
            hint = format_suggestion(name, view.features)
            raise MocatError(f"{spec.file}: `drop_features`: there is no feature '{name}'. {hint}")
        dropped_names.add(feature)
    indices = np.flatnonzero([name not in dropped_names for name in view.features])
    if not len(indices):
        raise MocatError(f"{spec.file}: `drop_features` leaves no feature. Remove the view.")
    record_exclusion("feature", "by `drop_features`", sorted(dropped_names))
    schema = Schema({"": view.features}, {"": view.coding}).select_features(indices)
    return view._replace(
        features=schema.views[""],
        rows=view.rows._replace(values=view.rows.values[:, indices]),
        coding=schema.get_coding(""),
    )
