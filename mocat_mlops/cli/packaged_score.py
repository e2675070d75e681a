"""The command that `score.pyz` runs: `mocat-score`, with the model of its own directory."""

from functools import partial
from pathlib import Path

from mocat_mlops.cli.common import Command
from mocat_mlops.cli.score import run_scoring_process, score, score_inputs
from mocat_mlops.errors import MocatError
from mocat_mlops.files import compute_file_sha256

# A package has one model, and installs neither MLflow nor Dask.
EXCLUDED_OPTIONS = ("model", "log", "scheduler")


def _verify_bundle(path: Path, label: str, expected_sha256: str) -> tuple[Path, str]:
    """Return `path` and `label`, or raise MocatError unless `path` is the packaged bundle."""
    if not path.is_file() or compute_file_sha256(path) != expected_sha256:
        raise MocatError(
            f"{path} is missing, damaged, or not the model {label}. Copy the whole package again."
        )
    return path, label


def main(bundle_path: Path, label: str, bundle_sha256: str) -> None:
    command = Command(
        score.name,
        params=[param for param in score.params if param.name not in EXCLUDED_OPTIONS],
        callback=partial(score_inputs, partial(_verify_bundle, bundle_path, label, bundle_sha256)),
        help=score.help,
    )
    run_scoring_process(command, "python score.pyz")
