"""The category levels that are fitted on the training rows."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from mocat_mlops import MocatError
from mocat_mlops.data.loaders.cohort_loader import open_cohort
from mocat_mlops.training.training_data import TrainingData

IS_TEST = np.arange(40) >= 30


def fit_category_codes(**columns):
    """Return the fitted levels of the categorical `columns`, and the first one's codes."""
    table = pd.DataFrame({"label": ["a", "a", "b", "b"] * 10, "age": range(40), **columns})
    table.set_axis([f"s{index:02}" for index in range(40)]).to_csv("all.csv", index_label="sample")
    view = f"{{file: all.csv, columns: [age], categorical: [{', '.join(columns)}]}}"
    Path("cohort.yaml").write_text(f"labels: all.csv\nviews: {{clinical: {view}}}")
    cohort = open_cohort("cohort.yaml")
    training_data = TrainingData(cohort, IS_TEST, seed=0)
    codes = training_data.convert_cohort_rows(cohort.values)[:, 1]
    return training_data.schema.get_coding("clinical").levels, codes


def test_category_only_in_test_rows_is_encoded_as_missing():
    levels, codes = fit_category_codes(site=["north", "south"] * 15 + ["east"] * 10)
    assert levels == {"site": ["north", "south"]}
    np.testing.assert_array_equal(codes, [0, 1] * 15 + [np.nan] * 10)


def test_rare_categories_are_pooled_as_other():
    levels, codes = fit_category_codes(
        site=["Alba", "Bern", *["north", "south"] * 14, *["Cork", "north"] * 5]
    )
    assert levels == {"site": ["north", "south", "(other)"]}
    assert codes.tolist() == [2, 2, *[0, 1] * 14, *[2, 0] * 5]


def test_column_of_nearly_unique_values_is_rejected():
    with pytest.raises(MocatError, match="'born' has 36 different values among 40 patients"):
        fit_category_codes(born=[f"19{30 + index % 36}-01-10" for index in range(40)])
