"""The examples in the documentation run, and its links resolve."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.commands import REPOSITORY, build_subprocess_env, read_csv_table
from support.shell_examples import read_shell_examples, run_shell_examples

from mocat_mlops.data.manifest.parser import read_manifest
from mocat_mlops.jobs.common.overrides import build_search_spaces


def read_example(page, language):
    """Return the first code block in `language` of the documentation `page`."""
    return re.search(f"(?s)```{language}\n(.*?)```", (REPOSITORY / "docs" / page).read_text())[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "expected_pattern"),
    [
        ("explanation/models.md", r"0\.[6-9]"),
        ("how-to/production.md", "60 rows"),
        ("tutorials/own-files.md", "meth is missing"),
    ],
)
def test_python_example_prints_expected_output(project, page, expected_pattern):
    Path("cohort/input.csv").rename("input.csv")
    code = (
        "import pandas; d = pandas.options.display; d.show_dimensions, d.max_columns = True, 99\n"
        + read_example(page, "python")
    )
    process = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert re.search(expected_pattern, process.stdout)


def test_settings_file_example_is_parsed(demo):
    Path("settings.yaml").write_text(read_example("reference/training.md", "yaml"))
    spaces = build_search_spaces(demo, "small", Path("settings.yaml"))
    assert spaces["mocat"].fixed["attention"] is False
    assert spaces["mmn"].fixed["k"] == 20


def test_manifest_example_is_parsed():
    Path("m.yaml").write_text(read_example("reference/manifest.md", "yaml"))
    views = read_manifest(Path("m.yaml")).views
    assert (views["meth"].preprocessing.impute, views["rna"].missing) == (
        "knn",
        ("not done", "-999"),
    )


def write_study(directory, patient_numbers):
    """Write clinical, RNA and methylation files for `patient_numbers`, and return the labels."""
    generator = np.random.default_rng(patient_numbers[0])
    patient_count = len(patient_numbers)
    patient_ids = pd.Index([f"PT-{number:04}" for number in patient_numbers])
    is_responder = generator.random(patient_count) < 0.5
    Path(directory).mkdir()
    clinical = {
        "response": np.where(is_responder, "responder", "resistant"),
        "age": generator.integers(30, 80, patient_count),
        "sex": generator.choice(["F", "M"], patient_count),
        "notes": [f"seen on day {number}, well" for number in patient_numbers],
    }
    pd.DataFrame(clinical, patient_ids.rename("patient_id")).to_excel(f"{directory}/clinical.xlsx")
    log_expression = generator.normal(np.linspace(3, 9, 300), 0.4, (patient_count, 300))
    log_expression[:, ::30] += is_responder[:, None]
    counts = generator.poisson(
        np.exp(log_expression) * generator.uniform(0.3, 3, (patient_count, 1))
    )
    rna = pd.DataFrame(counts, patient_ids + "-01A").add_prefix("GENE")
    rna.T.to_csv(f"{directory}/rna.tsv.gz", sep="\t")
    meth = pd.DataFrame(generator.beta(2, 2, (patient_count, 50)), patient_ids).add_prefix("cg")
    meth[4:].to_csv(f"{directory}/meth.csv", sep=";", decimal=",")
    return clinical["response"]


def test_api_reference_imports_every_documented_name():
    namespace = {}
    exec(read_example("reference/api.md", "python"), namespace)
    page = (REPOSITORY / "docs/reference/api.md").read_text()
    documented_names = re.findall(r"(?m)^::: \S+\.(\w+)$", page)
    assert set(documented_names) == set(namespace) - {"__builtins__"}


@pytest.mark.slow
def test_first_model_tutorial_writes_predictions():
    """Unlike the other examples, this one runs in bash exactly as written."""
    commands = read_shell_examples("tutorials/first-model.md")
    subprocess.run(["bash", "-euc", commands], env=build_subprocess_env(), check=True)
    predictions = read_csv_table("predictions.csv")
    assert len(predictions) == 60
    assert {"prediction", "p_case", "p_control", "prediction_set", "warnings"} <= set(predictions)


@pytest.mark.slow
def test_user_files_tutorial_predicts_a_new_batch():
    write_study("study", range(80))
    true_labels = write_study("batch2", range(100, 130))
    run_shell_examples(read_shell_examples("tutorials/own-files.md"))
    predictions = read_csv_table("predictions.csv").sort_values("sample")
    assert predictions["sample"].tolist() == [f"PT-{number:04}" for number in range(100, 130)]
    assert (predictions["prediction"] == true_labels).mean() > 0.9


@pytest.mark.slow
def test_readme_commands_train_export_and_score():
    write_study("study", range(100))
    true_labels = write_study("new_files", range(100, 130))
    Path("new_files/cohort.yaml").write_text(
        "id_length: 7\nviews: {rna: rna.tsv.gz, meth: meth.csv, clinical: clinical.xlsx}"
    )
    match = re.search("(?s)```sh\n(mocat data init.*?)```", (REPOSITORY / "README.md").read_text())
    stdout = run_shell_examples(match[1])
    assert "set for a sensitivity of 0.9" in " ".join(stdout.split())
    assert 0 < (read_csv_table("formula.csv")["term"] == "feature").sum() <= 21
    assert read_csv_table("out_of_fold.csv")["sample"].nunique() == 100
    assert (
        read_csv_table("predictions.csv").sort_values("sample")["prediction"] == true_labels
    ).mean() > 0.8


@pytest.mark.slow
def test_studies_guide_commands_write_reports():
    run_shell_examples(read_example("how-to/studies.md", "sh"))
    commands = f"""
        mlflow run {REPOSITORY} --env-manager local -e biomarkers -P dataset=demo -P repeats=2 \\
            -P model=mocat-demo-mmn/1 -P all-rows=true -P output=$PWD/launched
    """
    env = build_subprocess_env(MLFLOW_TRACKING_URI=f"sqlite:///{Path.cwd()}/mlflow.db")
    subprocess.run(["bash", "-euc", commands], env=env, check=True)
    for directory in ("comparison", "sweeps", "markers", "launched"):
        assert "Conclusion" in Path(directory, "report.html").read_text()
    assert "held_out_rise" not in read_csv_table("launched/biomarkers.csv")


@pytest.mark.slow
def test_another_lab_guide_adapts_the_model():
    subprocess.run(
        [sys.executable, "-c", read_example("how-to/another-lab.md", "python")], check=True
    )
    stdout = run_shell_examples(read_shell_examples("how-to/another-lab.md"))
    assert "ours-linear/1 transfers poorly to theirs:" in stdout
    # With so few errors, the calibration of these small models may miss its tolerance.
    report = Path("validation/report.html").read_text()
    assert re.search("theirs/1 transfers (well|in part)", report)
    predictions = read_csv_table("predictions.csv")
    assert predictions["warnings"].isna().all()
    assert (
        predictions["prediction"] == read_csv_table("theirs_later/labels.csv")["label"]
    ).mean() > 0.9


def list_anchors(page):
    titles = re.findall("(?m)^#+ (.*)", re.sub("(?s)```.*?```", "", page.read_text()))
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def test_links_resolve_and_the_readme_and_index_list_every_page():
    pages = sorted(REPOSITORY.glob("docs/**/*.md"))
    readme = REPOSITORY / "README.md"
    broken = []
    for page in (*pages, readme, REPOSITORY / "CHANGELOG.md", REPOSITORY / "registry/README.md"):
        prose = re.sub("(?s)```.*?```", "", page.read_text())
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / (file or page.name)
            if not target.exists() or (anchor and anchor not in list_anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert not broken
    for index_page, prefix in ((readme, "docs/"), (REPOSITORY / "docs/index.md", "")):
        linked_paths = re.findall(rf"\]\({prefix}([^)#]*)\)", index_page.read_text())
        linked_pages = {REPOSITORY / "docs" / path for path in linked_paths}
        assert linked_pages | {index_page} >= set(pages)
