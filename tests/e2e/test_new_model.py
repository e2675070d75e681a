"""Adding a model as docs/architecture.md describes: one class and one registry entry."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import torch
from support.commands import find_runs, run_mocat, run_score_command

from mocat_mlops import Model
from mocat_mlops.models import registry
from mocat_mlops.models.base import Estimator
from mocat_mlops.models.heads import Head
from mocat_mlops.models.linear import Ridge
from mocat_mlops.settings.base import Range, define_setting
from mocat_mlops.stored_format import STORED_TYPES


class Centroids(Head):
    def __init__(self, centres):
        super().__init__()
        self.register_buffer("centres", centres)

    def forward(self, views, present):
        logits = torch.cat(views, 1) @ self.centres.T - self.centres.square().sum(1) / 2
        return logits.softmax(1), None


@dataclass(eq=False, repr=False, kw_only=True)
class Centroid(Estimator):
    name = "centroid"
    title = "Shrunken centroids"
    suffix = "-centroid"

    shrinkage: float = define_setting(0.1, "Subtracted from each centroid", search=Range(0.0, 0.3))

    def fit_head(self, data):
        rows = torch.cat(data.views, 1)
        centres = torch.stack(
            [
                rows[data.y == class_index].mean(0)
                for class_index in range(self.resolved_outcome.output_count)
            ]
        )
        return Centroids(torch.nn.functional.softshrink(centres, self.shrinkage))


@pytest.mark.slow
def test_a_new_model_is_trained_benchmarked_registered_and_scored(request, monkeypatch):
    monkeypatch.setitem(STORED_TYPES, "mocat_mlops.Centroids", (f"{__name__}.Centroids", "centres"))
    original_models = list(registry.MODELS)
    request.addfinalizer(lambda: registry.MODELS.__setitem__(slice(None), original_models))
    registry.MODELS[:] = [Centroid, Ridge]  # Omit the slow models.
    run_mocat("data", "export", "demo", "cohort")
    options = ("--dataset", "cohort", "--trials", "3", "--set", "shrinkage=0.05..0.2")
    assert "Registered Shrunken centroids" in run_mocat("train", *options).stdout
    assert all(0.05 <= float(run.data.params["shrinkage"]) <= 0.2 for run in find_runs("trial"))
    assert len(find_runs("trial", "centroid")) == 3
    assert Model("registry:/mocat-ensemble/prod").info.settings["weight.centroid"] > 0

    uri = "registry:/mocat-centroid/prod"
    labels = pd.read_csv("cohort/labels.csv", index_col=0)
    predictions = run_score_command("cohort/input.csv", uri, "--explain")
    accuracy = np.mean(
        predictions["prediction"] == labels["label"][predictions["sample"]].to_numpy()
    )
    assert accuracy > 0.62  # On 60 patients; chance level is 0.5.
    assert predictions["top_features"].str.contains("marker").mean() > 0.9

    run_mocat("benchmark", *options, "--methods", "centroid,knn", "--runs", "1", "-o", "out.csv")
    assert pd.read_csv("out.csv")["accuracy"][0] == round(accuracy, 6)
    run_mocat(
        "biomarkers", "--dataset", "cohort", "--model", uri, "--repeats", "2", "-o", "top.csv"
    )
    assert pd.read_csv("top.csv")["feature"][:5].str.contains("marker").all()
