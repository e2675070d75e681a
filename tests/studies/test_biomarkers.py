from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import stats
from support import outcome_files
from support.commands import MODEL_URIS, find_runs, get_error_message, read_csv_table, run_mocat
from support.model_fitting import bind_estimator

from mocat_mlops import Model
from mocat_mlops.data.catalogue.synthetic import generate_cohort
from mocat_mlops.data.core.schema import Coding, Schema
from mocat_mlops.errors import MocatError
from mocat_mlops.jobs.biomarkers import _match_cohort_to_model, _select_held_out_rows
from mocat_mlops.models.linear import Ridge
from mocat_mlops.models.mocat.classifier import MocatClassifier
from mocat_mlops.models.occlusion import build_occluder
from mocat_mlops.outcomes.classification.metrics import compute_log_losses
from mocat_mlops.parallel.executors import CancellationToken
from mocat_mlops.studies.biomarkers import (
    FeatureRanking,
    choose_feature_sets,
    compute_joint_effects,
    compute_single_effects,
)
from mocat_mlops.studies.enrichment import EnrichmentAnalyser
from mocat_mlops.studies.fold_refit import fit_fold_models
from mocat_mlops.tracking.training_record import TrainingRecord
from mocat_mlops.training.checkpoints import Checkpoint
from mocat_mlops.training.training_data import TrainingData

IS_HELD_OUT = np.arange(200) % 4 == 0


@pytest.fixture
def irregular_cohort(demo):
    """Return a cohort with missing cells, a missing view, and categorical and sparse features."""
    values = demo.values.copy()
    values[:, 1] = (demo.y + (np.arange(200) % 3 == 0)) % 3
    values[np.random.default_rng(0).random(values.shape) < 0.02] = np.nan
    values[5, 80:120] = np.nan
    values[:, 90] = 0
    values[9, 90] = 1
    levels = Coding(levels={"meth_marker1": ["a", "b", "c"]})
    return replace(demo, values=values, schema=Schema(demo.schema.views, {"meth": levels}))


@pytest.mark.parametrize("components", [0, 60])
def test_per_fold_networks_reproduce_the_cross_validation_predictions(irregular_cohort, components):
    training_data = TrainingData(irregular_cohort, IS_HELD_OUT, 0)
    model = bind_estimator(MocatClassifier, training_data, steps=10, components=components)
    folds = training_data.tuning_folds
    pairs = list(zip(model.fit_folds(folds), folds.map_folds(lambda *fold: fold), strict=True))
    predictions = folds.merge_results(
        [head(valid.views, valid.present)[0] for head, (_, valid) in pairs]
    )
    assert_allclose(predictions, model.cross_validate(folds).predictions, atol=1e-5)
    head, (_, (views, present, _)) = pairs[0]
    occluded = build_occluder(head, views, present)(torch.tensor([[3]]))[0]
    views[0][:, 3] = 0
    assert_allclose(occluded, head(views, present)[0], atol=1e-5)


@pytest.mark.parametrize("classes", ["ab", "abc"])
def test_linearised_occlusion_is_within_five_percent_of_a_forward_pass(classes, monkeypatch):
    cohort = generate_cohort(patient_count=60, sizes={"a": 300, "b": 2}, classes=tuple(classes))
    training_data = TrainingData(cohort, np.zeros(60, bool), 0)
    rows = training_data.standardise_rows()
    model = bind_estimator(MocatClassifier, training_data, steps=20, components=12)
    head = model.fit(rows, training_data.y).head_.eval()
    fast_occluder = build_occluder(head, rows.views, rows.present)
    forward_occluder = build_occluder.dispatch(object)(head, rows.views, rows.present)
    assert fast_occluder.is_linear[:300].float().mean() > 0.9
    assert not fast_occluder.is_linear[300]
    # Each set has two linear columns, and either no other column or the nonlinear one.
    for other_column in (-1, 300):
        column_sets = torch.tensor([[index, other_column, index + 9] for index in range(200, 260)])
        reference = forward_occluder(torch.tensor([[other_column]]))
        expected = forward_occluder(column_sets) - reference
        actual = fast_occluder(column_sets) - reference
        assert 0 < (actual - expected).norm() < 0.05 * expected.norm()
    column_sets[::2, 1] = -1  # There are now two groups, which fit in one chunk or take two.
    unchunked = fast_occluder(column_sets)
    monkeypatch.setattr("mocat_mlops.models.mocat.occlusion.MAX_CHUNK_ELEMENTS", 1)
    assert_allclose(fast_occluder(column_sets), unchunked, atol=1e-6)


@pytest.mark.parametrize("model", MODEL_URIS)
def test_fast_occlusion_equals_a_forward_pass_without_the_features(
    project, irregular_cohort, model
):
    refitted = fit_fold_models(
        Model(model).pipeline()[-1], irregular_cohort, IS_HELD_OUT, 0, CancellationToken()
    )
    fold = refitted.folds[0]
    feature_sets = np.array([[0, -1, -1], [1, -1, -1], [90, -1, -1], [1, 80, 121], [2, 3, 239]])
    labels = irregular_cohort.y[fold.rows]
    loss_increases = refitted.compute_ablation_effects([fold], feature_sets)[0]
    assert (fold.get_columns(torch.tensor([[1]])) >= 0).sum() == 3

    def compute_loss_without(features):
        rows = torch.cat(fold.views, 1)
        columns = fold.get_columns(torch.tensor(features)[None])[0]
        rows[:, columns[columns >= 0]] = 0
        views = rows.split([view.shape[1] for view in fold.views], 1)
        return compute_log_losses(labels, fold.head(views, fold.present)[0].numpy())

    assert_allclose(
        loss_increases,
        [
            compute_loss_without(feature_set) - compute_loss_without([-1])
            for feature_set in feature_sets
        ],
        atol=2e-4,
    )
    assert np.abs(loss_increases[3]).max() > 0.05
    for folds, rows in ((refitted.folds, ~IS_HELD_OUT), (refitted.held_out_folds, IS_HELD_OUT)):
        row_indices = np.concatenate([evaluated_fold.rows for evaluated_fold in folds])
        assert sorted(row_indices) == list(np.flatnonzero(rows))


def test_held_out_rows_do_not_affect_the_ranking(project, demo):
    corrupted = replace(
        demo,
        values=np.where(IS_HELD_OUT[:, None], demo.values[::-1], demo.values),
        labels=np.where(IS_HELD_OUT, "case", demo.labels),
    )
    original_effects, corrupted_effects = (
        compute_single_effects(
            fit_fold_models(Model().pipeline()[-1], cohort, IS_HELD_OUT, 0, CancellationToken()),
            IS_HELD_OUT,
            240,
        )
        for cohort in (demo, corrupted)
    )
    assert_allclose(original_effects.arrays["rise"], corrupted_effects.arrays["rise"], atol=1e-7)


@pytest.mark.parametrize("labels", [outcome_files.SURVIVAL, outcome_files.JOINT])
def test_held_out_labels_do_not_change_the_out_of_fold_effects(labels):
    cohort = outcome_files.build_cohort(labels)
    held_out = IS_HELD_OUT[: len(cohort.samples)]
    effects = []
    reversed_labels = cohort.labels.copy()
    reversed_labels[held_out] = cohort.labels[held_out][::-1]
    model = bind_estimator(Ridge, TrainingData(cohort, held_out, 0))
    for variant in (cohort, replace(cohort, labels=reversed_labels)):
        refitted = fit_fold_models(model, variant, held_out, 0, CancellationToken())
        singles = compute_single_effects(refitted, held_out, len(cohort.schema.columns))
        joint = compute_joint_effects(
            refitted, held_out, choose_feature_sets(FeatureRanking(variant.schema, [singles], 5), 0)
        )
        effects.append((singles.arrays["rise"], *joint.arrays["singles.rise"].T))
    (rise, out_of_fold, held_out_effects), reversed_effects = effects
    assert_allclose(rise, reversed_effects[0], atol=1e-7)
    assert_allclose(out_of_fold, reversed_effects[1], atol=1e-7)
    assert held_out_effects.sum() > 0 > reversed_effects[2].sum()


@pytest.mark.slow
def test_the_command_finds_the_planted_markers(project):
    planted = [f"{view}_marker{n}" for view in ("rna", "meth") for n in range(6)]
    noise_features = [f"rna_noise{n}" for n in range(6, 120)]
    lines = ["\t".join(row) for row in (["PLANTED", "", *planted], ["OTHER", "", *noise_features])]
    Path("sets.gmt").write_text("\n".join(lines))
    options = ("--repeats", "2", "--gene-sets", "sets.gmt", "-o", "out")
    stdout = " ".join(run_mocat("biomarkers", "--dataset", "cohort", *options).stdout.split())
    ranking = pd.read_csv("out/biomarkers.csv")
    assert len(ranking) == 240
    assert ranking["log_loss_rise"].is_monotonic_decreasing
    assert ranking["feature"][:30].str.contains("marker").sum() >= 12  # Chance would find 2.
    assert ranking["repeats_in_top"].sum() == 60
    assert ranking["held_out_rise"][:30].notna().all()
    for phrase in ("on 60 held-out patients", "by construction", "rate of 5%: PLANTED."):
        assert phrase in stdout
    triples = pd.read_csv("out/triples.csv")
    random_sets = pd.read_csv("out/random.csv")
    assert len(random_sets) == 1000
    for rows in (triples, random_sets):
        views = {tuple(name.split(":")[0] for name in names) for names in rows.to_numpy()[:, :3]}
        assert views == {("meth", "mirna", "rna")}
    t_test = stats.ttest_ind(
        triples["log_loss_rise"], random_sets["log_loss_rise"], equal_var=False
    )
    assert f"t = {t_test.statistic:.1f}," in stdout
    assert {path.stem for path in Path("out/figures").iterdir()} == {"markers", "random", "chords"}
    assert [run.info.run_name for run in find_runs("fit")] == ["repeat 1", "repeat 2"]
    assert not any(b"synthetic-0" in path.read_bytes() for path in Path("out").rglob("*.*"))


def test_extended_cohort_holds_out_only_the_original_test_patients(project, demo):
    grown = replace(demo, samples=[*demo.samples[:20], *(f"new{n}" for n in range(180))])
    expected = [demo.predefined_split.get(sample) == "test" for sample in grown.samples]
    assert _select_held_out_rows(grown, Model().info).tolist() == expected


def test_uninformative_model_warns_and_different_classes_are_rejected(project):
    labels = read_csv_table("cohort/labels.csv")
    labels["label"] = np.random.default_rng(0).permutation(labels["label"])
    labels.to_csv("cohort/labels.csv", index=False)
    options = ("--dataset", "cohort", "--model", MODEL_URIS[1], "--repeats", "2", "--top", "3")
    stdout = " ".join(run_mocat("biomarkers", *options, "--all-rows").stdout.split())
    assert "the ranking may be noise" in stdout
    assert "No rows were held out" in stdout
    labels.replace("case", "ill").to_csv("cohort/labels.csv", index=False)
    assert "made for the classes case, control" in get_error_message("biomarkers", *options)


@pytest.mark.parametrize(
    ("view_count", "pair_count", "triple_count"), [(1, 0, 0), (2, 10, 0), (3, 24, 20)]
)
def test_feature_sets_span_views_even_if_one_view_has_all_top_features(
    view_count, pair_count, triple_count
):
    schema = generate_cohort(patient_count=10, sizes=dict.fromkeys("abc"[:view_count], 10)).schema
    arrays = {"rise": -np.arange(10.0 * view_count), "used": np.ones(10 * view_count, bool)}
    sets = choose_feature_sets(FeatureRanking(schema, [Checkpoint({}, arrays)] * 2, 5), 0)
    assert (len(sets.pairs), len(sets.triples)) == (pair_count, triple_count)
    assert sets.random.shape == ((1000, view_count) if pair_count else (0, 2))


def test_enrichment_is_fishers_test_on_the_tested_genes():
    genes = [f"G{n}" for n in range(40)]
    Path("sets.gmt").write_text("\t".join(["A", "", *genes[:8], "UNMEASURED\nB", "", *genes[6:]]))
    Path("map.csv").write_text("probe,gene\ncg1,G0;G1\n")
    features = ["cg1", "g2|77", "G3_1234", *genes[4:], "unknown"]
    sets = EnrichmentAnalyser(Path("sets.gmt"), Path("map.csv"), features)
    first, second = sets.compute_enrichment([0, 1, 2, 20, 39], range(40)).rows
    assert first["marker_genes"] == "G0 G1 G2 G3"
    assert first["p"] == pytest.approx(stats.fisher_exact([[4, 4], [1, 31]], "greater").pvalue)
    assert (first["q"], second["markers"]) == (pytest.approx(2 * first["p"]), 1)
    Path("map.csv").write_text("gene,probe\nG0,cg1\n")
    with pytest.raises(MocatError, match="Put the features first"):
        EnrichmentAnalyser(Path("sets.gmt"), Path("map.csv"), features)
    with pytest.raises(MocatError, match="Give a --gene-map"):
        EnrichmentAnalyser(Path("sets.gmt"), None, ["cg1"])


def test_reordered_numeric_outcomes_are_matched_by_name():
    numeric_columns = [outcome_files.IC50, outcome_files.VIABILITY]
    cohort, swapped = (
        outcome_files.build_cohort({"numeric": columns})
        for columns in (numeric_columns, numeric_columns[::-1])
    )
    model = bind_estimator(Ridge, TrainingData(cohort, np.zeros(len(cohort.samples), bool), 0))
    assert_allclose(swapped.y[:, ::-1], cohort.y)
    assert_allclose(_match_cohort_to_model(swapped, model, "mocat/1").y, cohort.y)


@pytest.mark.parametrize("has_events", [True, False])
def test_test_patients_with_no_event_are_not_held_out(monkeypatch, has_events):
    cohort = outcome_files.build_cohort(outcome_files.SURVIVAL)
    is_test = (np.arange(len(cohort.y)) < 30) & ((cohort.y[:, 1] == 0) | has_events)
    test_ids = frozenset(np.array(cohort.samples)[is_test])
    record = TrainingRecord(None, frozenset(cohort.samples) - test_ids, frozenset(), {}, test_ids)
    monkeypatch.setattr(TrainingRecord, "from_store", lambda _: record)
    assert _select_held_out_rows(cohort, None).tolist() == (is_test & has_events).tolist()
