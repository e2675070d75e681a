"""The product's test scores on real tasks, paired with those of scikit-learn peers.

MOCAT_TEST_DATA=DIRECTORY python benchmarks/tasks.py [development|TASK_PATTERN]

Run cohort_tasks.py and peers.py first, as `make bench-accuracy` does. Choose defaults with
`development`, which reads only the development tasks.
"""

import contextlib
import io
import os
import sys
import tempfile

import numpy as np
import pandas as pd
from harness import CACHE_DIRECTORY
from sklearn.metrics import r2_score, roc_auc_score
from task_files import (
    COHORT_TASKS_DIRECTORY,
    PEERS_DIRECTORY,
    REFERENCE_SCORES_FILE,
    SPLIT_COUNT,
    TaskSplit,
    iter_task_splits,
    read_predictions,
    write_predictions,
)

import mocat_mlops

DEVELOPMENT_TASKS = (
    *("csf_alzheimer", "stabl_dream_preterm", "stabl_labor_external", "stabl_labor"),
    *("deepmicro_cirrhosis", "deepmicro_ibd", "gut_jacobs_ibd", "gut_he_infant_age"),
    *("mlrepo_gevers_crohn", "mlrepo_gevers_pcdai", "skf_cll_sub_111", "skf_colon"),
    *("survset_aml_bull", "survset_chop"),
)
OUTPUT_DIRECTORY = CACHE_DIRECTORY / "tasks"
MODELS = ["ensemble", "mocat", "linear", "mmn"]
PEERS = ["ridge", "lasso", "forest"]
PEER_MEAN = "peer_mean"
MAIN_METRICS = {"classes": "auc", "number": "r2", "survival": "c_index"}
CV_COLUMN = "cross-validated score"
SET_COLUMN = "prediction_set"
MIN_PROBABILITY = 1e-3  # in the log loss, as a forest may predict 0
LARGE_GAP = 0.05


def train_models(split: TaskSplit, views: dict[str, pd.DataFrame]) -> mocat_mlops.Training:
    spec = split.spec
    labels = split.read_labels("train")
    match spec["kind"]:
        case "classes":
            arguments = {"labels": labels["label"]}
        case "number":
            arguments = {"numeric": labels[spec["label_columns"]]}
        case _:
            arguments = {"time": labels["time"], "event": labels["event"]}
    if spec.get("group_column"):
        arguments["groups"] = labels[spec["group_column"]].astype(str)
    if spec.get("site_column") and labels[spec["site_column"]].nunique() > 1:
        arguments["sites"] = labels[spec["site_column"]]
    training_views = {name: view[view.index.isin(labels.index)] for name, view in views.items()}
    return mocat_mlops.train(training_views, **arguments, holdout=0, jobs=1)


def predict_with_product(split: TaskSplit) -> dict[str, pd.DataFrame]:
    """Train with the defaults, and score the test rows as they are, without adaptation."""
    views = split.read_views()
    test_samples = split.read_labels("test").index
    test_views = {name: view[view.index.isin(test_samples)] for name, view in views.items()}
    predictions = {}
    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stderr(io.StringIO()):
        os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{directory}/mlflow.db"
        training = train_models(split, views)
        cv_scores = training.metrics["value"].unstack("metric")
        for name in MODELS:
            scored = training.models[name].predict(test_views, force=True).reindex(test_samples)
            outputs = scored.filter(regex=f"^(p_|predicted_|risk$|{SET_COLUMN}$)")
            outputs.columns = outputs.columns.str.replace("^(p|predicted)_", "", regex=True)
            predictions[name] = outputs
    main_scores = cv_scores.filter(regex=rf"^{MAIN_METRICS[split.spec['kind']]}(\.|$)")
    predictions["ensemble"][CV_COLUMN] = main_scores.loc["Ensemble"].mean()
    return predictions


def compute_concordance(labels: pd.DataFrame, risks: np.ndarray) -> float:
    """Return Harrell's C."""
    times = labels["time"].to_numpy()
    earlier, later = np.nonzero((times[:, None] < times) & (labels[["event"]].to_numpy() == 1))
    return (1 + np.sign(risks[earlier] - risks[later]).mean()) / 2


def compute_metrics(spec: dict, labels: pd.DataFrame, predictions: pd.DataFrame) -> dict:
    """Return the `score`, which is the AUC, R² or Harrell's C, and more metrics for classes."""
    if spec["kind"] == "survival":
        return {"score": compute_concordance(labels, predictions["risk"].to_numpy())}
    if spec["kind"] == "number":
        columns = spec["label_columns"]
        return {"score": r2_score(labels[columns], predictions[columns])}
    probabilities = predictions.drop(columns=SET_COLUMN, errors="ignore")
    is_true_class = pd.get_dummies(labels["label"])
    true_probabilities = (probabilities[is_true_class.columns] * is_true_class).sum(axis=1)
    metrics = {
        "score": roc_auc_score(is_true_class, probabilities[is_true_class.columns]),
        "log loss": -np.log(true_probabilities.clip(MIN_PROBABILITY)).mean(),
        "accuracy": (probabilities.idxmax(axis=1) == labels["label"]).mean(),
    }
    if SET_COLUMN in predictions:
        pairs = zip(labels["label"], predictions[SET_COLUMN].astype(str), strict=True)
        metrics["coverage"] = np.mean([label in names.split("|") for label, names in pairs])
    return metrics


def assess_split(split: TaskSplit) -> list[dict]:
    """Return a row of metrics for each method."""
    spec = split.spec
    peers = read_predictions(PEERS_DIRECTORY, split)
    members = [peers[name] for name in PEERS]
    if spec["kind"] == "survival":
        members = [(risks - risks.mean()) / (risks.std(ddof=0) + 1e-12) for risks in members]
    methods = {**peers, PEER_MEAN: sum(members) / len(members)}
    methods |= read_predictions(OUTPUT_DIRECTORY, split)
    labels = split.read_labels("test")
    rows = []
    for method, predictions in methods.items():
        cv_score = predictions.pop(CV_COLUMN).iloc[0] if CV_COLUMN in predictions else np.nan
        metrics = compute_metrics(spec, labels, predictions)
        keys = {"task": split.directory.name, "split": split.index, "method": method}
        rows.append({**keys, **metrics, "optimism": cv_score - metrics["score"]})
    return rows


def format_mean(values: pd.Series) -> str:
    """Format the mean of `values`, one per task, with its standard error."""
    return f"{values.mean():+.3f} ({values.sem():.3f})"


def print_group_table(scores: pd.DataFrame, groups: dict[str, list[str]]) -> None:
    """Print each group's mean scores, and each model's paired gain over the peers' mean."""
    rows = {}
    for name, tasks in groups.items():
        group = scores.loc[tasks]
        gains = {
            f"{model} - {PEER_MEAN}": group[model] - group[PEER_MEAN] for model in MODELS[:2]
        } | {"ensemble - ridge": group["ensemble"] - group["ridge"]}
        gaps = group[PEERS].max(axis=1) - group["ensemble"]
        rows[f"{name} ({len(tasks)})"] = {
            **group.mean().round(3),
            **{title: format_mean(gain) for title, gain in gains.items()},
            f"over {LARGE_GAP} behind a peer": int((gaps > LARGE_GAP).sum()),
        }
    print(pd.DataFrame(rows).T.to_string(), end="\n\n")


def print_published_comparison(results: pd.DataFrame, splits: list[TaskSplit]) -> None:
    """Print the ensemble's mean AUC beside the published ones, on the same folds."""
    ensemble_scores = results.query("method == 'ensemble'").set_index(["task", "split"])["score"]
    rows = {}
    for split in splits:
        if (path := split.directory / REFERENCE_SCORES_FILE).exists():
            published = pd.read_csv(path).query(f"fold == {split.index}").set_index("method")
            key = (split.directory.name, split.index)
            rows[key] = {**published["roc_auc_score"], "ensemble": ensemble_scores[key]}
    if rows:
        print(pd.DataFrame(rows).mean(axis=1).sort_values().round(3).to_string(), end="\n\n")


def main(selection: str = "") -> None:
    pattern = f"^({'|'.join(DEVELOPMENT_TASKS)})$" if selection == "development" else selection
    write_predictions(predict_with_product, pattern, OUTPUT_DIRECTORY)
    splits = list(iter_task_splits(pattern))
    results = pd.DataFrame(row for split in splits for row in assess_split(split))
    means = results.query(f"split < {SPLIT_COUNT}").groupby(["task", "method"]).mean()
    tables = {
        metric: means[metric].unstack()[[*MODELS, *PEERS, PEER_MEAN]]
        for metric in means.columns.drop("split")
    }
    for metric in ("score", "log loss", "accuracy"):
        if metric in tables:
            print(metric, tables[metric].dropna().round(3).to_string(), sep="\n", end="\n\n")

    groups: dict[str, list[str]] = {}
    for split in splits:
        task = split.directory.name
        names = ["cohort tasks"]
        if split.directory.parent != COHORT_TASKS_DIRECTORY:
            half = "development" if task in DEVELOPMENT_TASKS else "held out"
            site_group = "several sites" if split.spec.get("site_column") else "one site"
            names = ["all", half, split.spec["kind"], site_group]
        if split.index == 0:
            for name in names:
                groups.setdefault(name, []).append(task)
    print_group_table(tables["score"], dict(sorted(groups.items())))
    print_published_comparison(results, splits)
    for metric in ("optimism", "coverage"):
        if metric in tables and "one site" in groups:
            values = tables[metric].loc[groups["one site"], "ensemble"].dropna()
            print(f"The ensemble's {metric} on tasks with one site: {format_mean(values)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
