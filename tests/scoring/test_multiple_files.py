"""Several inputs to one `mocat-score`. tests/parallel/test_cluster.py has the same on Dask."""

import pickle
from pathlib import Path

import pandas as pd
import pytest
from support.commands import MODEL_URIS, find_runs, get_error_message, run_mocat, run_score_command

from mocat_mlops import limits
from mocat_mlops.bundle.session import Bundle
from mocat_mlops.data.files.streams import InMemoryFile
from mocat_mlops.errors import MocatError
from mocat_mlops.jobs import score as job
from mocat_mlops.jobs.score import Scorer
from mocat_mlops.scoring.predict import ScoringOptions
from mocat_mlops.tracking.resolve import find_bundle


@pytest.mark.parametrize("jobs", [1, 3])
def test_each_file_is_scored_independently_and_in_argument_order(rows, jobs):
    rows[:25].to_csv("b.csv.gz", index=False)
    rows[20:].iloc[:, ::-1].to_parquet("a.parquet")
    files = ["b.csv.gz", "cohort", "a.parquet"]
    separate_predictions = [
        run_score_command(file, MODEL_URIS[2]).assign(file=file) for file in files
    ]
    combined_predictions = run_score_command(
        files[0], MODEL_URIS[2], *files[1:], "--jobs", jobs, "--log"
    )
    pd.testing.assert_frame_equal(
        combined_predictions, pd.concat(separate_predictions, ignore_index=True)
    )
    assert [run.data.metrics["rows"] for run in find_runs("scoring")] == [25, 200, 40]


def test_invalid_file_is_named_and_nothing_is_written_or_logged(rows):
    rows.set_index("sample").mul(1000).to_csv("scaled.csv")
    for invalid_path in ("scaled.csv", "absent.csv"):
        message = get_error_message(
            "score", "cohort/input.csv", invalid_path, "-o", "out.csv", "--log"
        )
        assert message.count(invalid_path) == 1
    assert not Path("out.csv").exists()
    assert not find_runs("scoring")
    assert "named twice" in get_error_message("score", "scaled.csv", "./scaled.csv", status=2)
    run_mocat("score", "cohort/input.csv", "scaled.csv", "-o", "scaled.csv", status=2)


def test_used_scorer_is_picklable_and_its_repr_omits_the_bundle_bytes(rows):
    path, label = find_bundle(MODEL_URIS[2])
    scorer = Scorer(path, label, "cpu", ScoringOptions())
    source = Path("cohort/input.csv")
    expected = scorer.score(source, source)
    for _ in range(2):
        scorer = pickle.loads(pickle.dumps(scorer))
        path.unlink(missing_ok=True)
        assert scorer.score(source, InMemoryFile.from_path(source)) == expected
    assert repr(scorer.model) == str(path)


def test_cluster_client_opens_the_bundle_only_for_non_table_inputs(project, monkeypatch):
    opened_paths = []
    scorer = Scorer(*find_bundle(MODEL_URIS[0]), "cpu", ScoringOptions())

    def open_and_record(path):
        opened_paths.append(path)
        return Bundle(path)

    monkeypatch.setattr(job, "Bundle", open_and_record)
    table_path = Path("cohort/input.csv")
    directory = Path("cohort")
    inputs = job._iter_serialisable_inputs([table_path, table_path, directory, directory], scorer)
    assert [len(opened_paths) for _ in inputs] == [0, 0, 1, 1]


def test_file_above_the_transfer_limit_is_rejected(monkeypatch):
    monkeypatch.setattr(limits, "MAX_TRANSFER_BYTES", 9)
    Path("rows.csv").write_text("sample,a\nx,1\n")
    with pytest.raises(MocatError, match=r"rows\.csv: there are more bytes to send"):
        InMemoryFile.from_path(Path("rows.csv"))
