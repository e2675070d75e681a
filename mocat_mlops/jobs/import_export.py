"""Exporting a registered model as a bundle or a formula, and importing a bundle into a store."""

import hashlib
import re
import shutil
from pathlib import Path

from mocat_mlops.bundle.session import Bundle
from mocat_mlops.data.tables.formats import SUFFIXES, TEXT_SUFFIXES
from mocat_mlops.errors import MocatError, PathNotFoundError
from mocat_mlops.files import compute_file_sha256, write_atomically
from mocat_mlops.scoring.writers import write_file
from mocat_mlops.tracking.model_uri import RegisteredVersion
from mocat_mlops.tracking.resolve import find_bundle

FORMULA_SUFFIXES = (".csv", ".tsv")
ALL_TABLE_SUFFIXES = (*SUFFIXES, *TEXT_SUFFIXES, ".json", ".xls")
FORMULA_HEADER = re.compile(rb"term[,\t]feature[,\t]view[,\t]level[,\t]")


def export_model(reference: str, target: Path, include_patients: bool) -> str:
    """Write the model to `target`, as a formula if that is a table. Return the model's label."""
    if target.is_file() and not _is_earlier_export(target):
        raise MocatError(f"{target} exists, and is not an earlier export. Choose another name.")
    if target.suffix.lower() not in FORMULA_SUFFIXES and target.name.lower().endswith(
        ALL_TABLE_SUFFIXES
    ):
        raise MocatError(f"{target}: end the name in .csv or .tsv for a formula, or else in .onnx.")
    path, label = find_bundle(reference)
    info = Bundle(path).info
    if target.suffix.lower() in FORMULA_SUFFIXES:
        from mocat_mlops.export.formula import build_formula_table

        write_file(build_formula_table(path, info), target)
        return label
    if info.holds_patients and not include_patients:
        raise MocatError(
            f"{label} holds its training patients' values, without ids. To export it all the same,"
            " use --include-patients, and guard the file as you do the cohort."
        )
    with (
        write_atomically(target) as staging_path,
        path.open("rb") as source,
        staging_path.open("wb") as destination,
    ):
        shutil.copyfileobj(source, destination)
    return label


def _is_earlier_export(file: Path) -> bool:
    """Return whether an export may replace `file`. Any other table may be the user's data."""
    if re.search("/registry/(runs|versions)/", file.resolve().as_posix()):
        return False
    if file.suffix.lower() not in FORMULA_SUFFIXES:
        return file.suffix == ".onnx"
    with file.open("rb") as content:
        return bool(FORMULA_HEADER.match(content.read(100)))


def import_model(path: Path, name: str | None) -> RegisteredVersion:
    """Register the bundle at `path` under `name`, by default the name that it records."""
    if not path.is_file():
        raise PathNotFoundError(f"The bundle file {path} does not exist.")
    info = Bundle(path).info

    from mocat_mlops.jobs.common.registration import open_registration
    from mocat_mlops.settings.options import MAX_MODEL_NAME_LENGTH, check_model_name
    from mocat_mlops.tracking.job_locks import open_job_directory
    from mocat_mlops.tracking.registry import Registry
    from mocat_mlops.tracking.runs import open_root_run
    from mocat_mlops.tracking.store import open_store
    from mocat_mlops.tracking.task_signature import TaskSignature

    name = name or info.name
    check_model_name(name, max_length=max(MAX_MODEL_NAME_LENGTH, len(info.name)))
    with open_store() as store:
        registry = Registry(store)
        registry.check_name_available(name, TaskSignature.from_metadata(info))
        params = {**info.provenance, **info.settings}
        job_key = hashlib.sha256(f"import {name} {compute_file_sha256(path)}".encode()).hexdigest()[
            :16
        ]
        with (
            # After a failure, the same command reopens the run and completes its version.
            open_job_directory(store, job_key, fatal_error_type=MocatError) as job_directory,
            open_root_run(store, f"import {name}", params, "import", job_directory.name) as run,
            open_registration(registry) as registration,
        ):
            run.log_batch(metrics=info.metrics)
            registration.stage_bundle(name, run, info, path)
            (version,) = registration.register_versions().values()
    return version
