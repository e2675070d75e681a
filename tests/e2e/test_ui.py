"""The MLflow UI, in a real browser with a fresh profile."""

import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from support.commands import find_runs, run_mocat, start_mlflow_ui

CHROMIUM = (
    shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
)
OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


def compare_trials(page, link, model, trial_count):
    """Select and compare the trials of `model` as the docs describe, and return the axis titles."""

    def locate_row(name):
        rows = page.locator(".ag-pinned-left-cols-container .ag-row")
        return rows.filter(has=page.get_by_role("link", name=name, exact=True))

    page.goto(link)
    locate_row("train cohort").get_by_role("button").click()
    locate_row(model).get_by_role("button").click()
    locate_row(f"{model} trial {trial_count - 1}").locator(".ag-checkbox-input").click()
    locate_row(f"{model} trial 0").locator(".ag-checkbox-input").click(modifiers=["Shift"])
    page.get_by_role("button", name="Compare", exact=True).click()
    expect(page.get_by_text(re.compile(r"Comparing \d\d Runs"))).to_be_visible()
    return page.locator(".parcoords .axis-title")


@pytest.mark.slow
# CI installs Chromium, so there its absence is a failure.
@pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="needs Chromium on the PATH")
def test_the_ui_compares_trials_and_shows_the_card_and_the_report(trained, project):
    runs_path, comparison_path = re.findall(r"http://127.0.0.1:5000(\S+)", trained.result.stdout)
    run_mocat("models", "tidy")
    expect.set_options(timeout=30_000)
    with start_mlflow_ui() as url, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE_FLAGS)
        for model, settings in (
            ("mocat", ["lambda1", "lambda2", "lambda3"]),
            ("mmn", ["k", "sigma2", "size_correction"]),
        ):
            page = browser.new_page(viewport={"width": 1500, "height": 1300})
            axes = compare_trials(page, url + runs_path, model, trial_count=20)
            expect(axes).to_have_text([*settings, "cv_search_objective"])
        page.goto(f"{url}/#/models/mocat-mmn/versions/1")
        expect(page.get_by_text("For research use only.")).to_be_visible()
        expect(page.get_by_text("(rna_marker0, rna_marker1 and 118 more)")).to_be_visible()
        page.goto(f"{url}/#/models/mocat-ensemble")
        expect(page.get_by_text("Each version has a model card")).to_be_visible()
        expect(page.get_by_text('"action"')).to_have_count(0)
        page.goto(f"{url}/#/experiments/1/models")
        expect(page.get_by_role("link", name="mocat-linear", exact=True).first).to_be_visible()

        page.goto(url + comparison_path)
        run_rows = page.locator(".ag-pinned-left-cols-container .ag-row")
        expect(run_rows).to_have_count(len(find_runs("model")))
        auc = find_runs("model", "ensemble")[0].data.metrics["test_auc"]
        expect(page.locator(".ag-center-cols-container")).to_contain_text(f"{auc:.9f}"[:5])

        page.goto(f"{url}/#/experiments/1/runs/{find_runs('parent')[0].info.run_id}")
        expect(page.get_by_text("On 60 test patients, its AUC is")).to_be_visible()
        with page.expect_popup() as popup:
            page.get_by_role("link", name="The report").click()
        report = popup.value.frame_locator("iframe")
        expect(report.get_by_text("On 60 test patients, its AUC is")).to_be_visible()
        expect(report.locator("img")).to_have_count(8)
        width_script = "images => images.map(image => image.naturalWidth)"
        assert all(report.locator("img").evaluate_all(width_script))
