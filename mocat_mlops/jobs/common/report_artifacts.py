"""Writing a report to its run's artifacts, and to the user's output path."""

from pathlib import Path

from mocat_mlops.files import write_files
from mocat_mlops.reports.document.directory import PAGE_FILE_NAME, replace_report
from mocat_mlops.reports.document.html import Report
from mocat_mlops.tracking.runs import Run


def publish_report(run: Run | None, report: Report, output: Path | None) -> tuple[str, str]:
    """Write `report` to the run's artifacts and to `output`.

    `output` is a directory for a copy of every file, or a CSV file for the main table. Return the
    locations of the HTML page and of the main table; one that was not written is empty.
    """
    files = report.render_files()
    table_name = next(iter(report.csv_tables))
    page_location = ""
    table_location = ""
    if run:
        run.log_files(files)
        page_location = run.get_artifact_address(PAGE_FILE_NAME)
        table_location = run.get_artifact_address(table_name)
    if output and output.suffix.lower() == ".csv":
        write_files({output.name: files[table_name]}, output.parent)
        table_location = str(output)
    elif output:
        replace_report(files, output)
        page_location = str(output / PAGE_FILE_NAME)
        table_location = str(output / table_name)
    return page_location, table_location
