"""Project directories that are trained once and then copied for each test."""

import os
import shutil
from pathlib import Path

from filelock import FileLock

from support.commands import read_csv_table


def build_shared_directory(tmp_path_factory, name, build):
    """Return the directory `name`, which `build(directory)` fills once for all xdist workers."""
    root = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        root = root.parent
    directory = root / name
    marker_path = root / f"{name}.complete"
    with FileLock(root / f"{name}.lock"):
        if not marker_path.exists():
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir()
            build(directory)
            marker_path.touch()
    return directory


def copy_project(source, destination):
    """Copy the project `source` to `destination`, which may exist, and return `destination`.

    Each model version has a read-only copy of the package in `code/`. Those are nine tenths of
    the files, so they are linked instead of copied.
    """
    source = Path(source).absolute()

    def link_package(directory, names):
        if Path(directory).name != "code":
            return []
        link_directory = Path(destination, Path(directory).relative_to(source))
        link_directory.mkdir(parents=True)
        for name in names:
            (link_directory / name).symlink_to(Path(directory, name))
        return names

    return shutil.copytree(source, destination, ignore=link_package, dirs_exist_ok=True)


def strengthen_test_markers(effect=0.3):
    """Add `effect` deviations to the markers of the demo's test patients, in `cohort/`.

    Without it, those 60 patients barely show that a model beats the null model.
    """
    labels = read_csv_table("cohort/labels.csv").set_index("sample").query("split == 'test'")
    for view in ("meth", "mirna", "rna"):
        rows = read_csv_table(f"cohort/{view}.csv").set_index("sample")
        for first_column, label in enumerate(("case", "control")):
            markers = rows.columns[first_column:6:2]
            samples = labels.index[labels["label"] == label]
            rows.loc[samples, markers] += effect * rows[markers].std()
        rows.to_csv(f"cohort/{view}.csv")
