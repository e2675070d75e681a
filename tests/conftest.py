"""Global test settings, and the fixtures that several test directories share."""

import gc
import json
import os
import sqlite3
import tarfile
from contextlib import chdir, closing
from pathlib import Path
from types import SimpleNamespace

import pytest
import sqlalchemy
from hypothesis import settings
from mlflow.store.db import utils as database_utils
from support.commands import QUICK_OPTIONS, REPOSITORY, read_csv_table, run_mocat
from support.projects import build_shared_directory, copy_project
from threadpoolctl import threadpool_limits

from mocat_mlops.data.catalogue import load
from mocat_mlops.environment import GC_THRESHOLD, TELEMETRY_OPT_OUT

PROJECT_NAME = "a project é"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# The tests run in one process per core. A second BLAS or OpenMP thread would busy-wait for a core,
# which makes small matrix operations up to ten times slower.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")
threadpool_limits(1)
gc.set_threshold(GC_THRESHOLD)  # as the commands do

for name in ("TRACKING_URI", "REGISTRY_URI", "RUN_ID", "EXPERIMENT_ID", "EXPERIMENT_NAME"):
    os.environ.pop(f"MLFLOW_{name}", None)
os.environ.update(TELEMETRY_OPT_OUT)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch, request):
    """Run each test in `tmp_path`, with a private cache unless the test is marked slow."""
    monkeypatch.chdir(tmp_path)
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setenv("MOCAT_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture(scope="session", autouse=True)
def migrate_database():
    """Run MLflow's migrations, which take over a second, for only the first new SQLite store.

    Later stores get a copy of its empty tables. The fixture's value is MLflow's own function.
    """
    initialise_tables = database_utils._initialize_tables

    def migrate_or_copy_tables(engine):
        has_template = template.execute("SELECT 1 FROM sqlite_master").fetchone()
        if engine.name != "sqlite" or sqlalchemy.inspect(engine).get_table_names():
            return initialise_tables(engine)
        with closing(sqlite3.connect(engine.url.database)) as database:
            if has_template:
                return template.backup(database)
            initialise_tables(engine)
            return database.backup(template)

    with (
        closing(sqlite3.connect(":memory:", check_same_thread=False)) as template,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(database_utils, "_initialize_tables", migrate_or_copy_tables)
        yield initialise_tables


@pytest.fixture(scope="session")
def demo():
    return load("demo")


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """Train once on the demo cohort; return the project `directory` (read-only) and `result`."""

    def train_project(directory):
        (directory / PROJECT_NAME).mkdir()
        with chdir(directory / PROJECT_NAME):
            run_mocat("data", "export", "demo", "cohort")
            result = run_mocat(
                "train", "--dataset", "cohort", *QUICK_OPTIONS, "--trials", "20", "--jobs", "2"
            )
        output = {"stdout": result.stdout, "stderr": result.stderr}
        (directory / "output.json").write_text(json.dumps(output))

    directory = build_shared_directory(tmp_path_factory, "trained", train_project)
    result = SimpleNamespace(**json.loads((directory / "output.json").read_text()))
    return SimpleNamespace(directory=directory / PROJECT_NAME, result=result)


@pytest.fixture
def project(trained, tmp_path):
    """Copy `trained.directory` into the working directory, and return its path."""
    return copy_project(trained.directory, tmp_path)


@pytest.fixture(scope="session")
def format2_project(tmp_path_factory):
    """Extract the project that release 0.2.0 wrote. Tests that write to it must copy it."""
    directory = tmp_path_factory.mktemp("format2")
    with tarfile.open(REPOSITORY / "tests/fixtures/format2-project.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    return directory


@pytest.fixture
def rows(project):
    return read_csv_table("cohort/input.csv")


@pytest.fixture
def real():
    """Return a function that finds a real dataset's directory, or skips the test without it.

    The project may not distribute these datasets. docs/architecture.md lists them.
    """

    def find_dataset(name):
        data_root = os.environ.get("MOCAT_TEST_DATA", REPOSITORY.parent / "shared/data")
        directory = Path(data_root, name)
        if not directory.is_dir():
            pytest.skip(f"set MOCAT_TEST_DATA to a directory that contains {name}")
        return directory.resolve()

    return find_dataset


@pytest.fixture
def rosmap(real):
    return real("ROSMAP")
