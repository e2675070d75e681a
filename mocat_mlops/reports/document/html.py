"""The report data model, rendered as a self-contained HTML page with SVG and CSV files."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np

from mocat_mlops.reports.document.directory import PAGE_FILE_NAME
from mocat_mlops.scoring.writers import encode_delimited

Records = Sequence[Mapping[str, Any]]


class Plot(NamedTuple):
    svg: bytes
    records: Records  # the values that `svg` draws, and no others


class Figure(NamedTuple):
    name: str
    caption: str
    plot: Plot

    @property
    def data_url(self) -> str:
        return f"data:image/svg+xml;base64,{base64.b64encode(self.plot.svg).decode()}"


@dataclass(frozen=True)
class Section:
    title: str  # An empty title continues the previous section.
    paragraphs: Sequence[str] = ()
    table: Sequence[Sequence[str]] = ()  # The first row is the header.
    figures: Sequence[Figure] = ()
    csv_tables: Mapping[str, Records] = field(default_factory=dict)  # keyed by file name


@dataclass(frozen=True)
class Report:
    """A report. The first section has the main table; the first of `csv_tables` has it in full."""

    title: str
    description: str
    conclusion: Sequence[str]
    sections: Sequence[Section]
    csv_tables: Mapping[str, Records] = field(default_factory=dict)  # keyed by file name
    provenance: Mapping[str, object] = field(default_factory=dict)  # options and code versions
    verdicts: Sequence[Sequence[str]] = ()  # the conclusion's table; the first row is the header

    def render_files(self) -> dict[str, bytes]:
        """Return the contents of the page, the plots and the CSV tables, keyed by relative path."""
        figures = [figure for section in self.sections for figure in section.figures]
        tables = dict(self.csv_tables)
        for section in self.sections:
            tables |= section.csv_tables
        tables |= {f"figures/{figure.name}.csv": figure.plot.records for figure in figures}
        files = {name: _serialize_csv(rows) for name, rows in tables.items() if rows}
        files |= {f"figures/{figure.name}.svg": figure.plot.svg for figure in figures}
        template_source = Path(__file__).with_name("page.html").read_text("utf-8")
        template = jinja2.Template(template_source, autoescape=True, trim_blocks=True)
        return files | {PAGE_FILE_NAME: template.render(report=self, files=files).encode()}


def add_file_prefix(sections: Sequence[Section], prefix: str) -> list[Section]:
    """Return `sections` with `prefix` before the name of each figure and CSV table."""
    return [
        replace(
            section,
            figures=[figure._replace(name=prefix + figure.name) for figure in section.figures],
            csv_tables={prefix + name: rows for name, rows in section.csv_tables.items()},
        )
        for section in sections
    ]


def _serialize_csv(rows: Records) -> bytes:
    """Return `rows` as CSV, with floats rounded to six significant digits and NaN left empty."""

    def round_cell(value: Any) -> Any:
        if isinstance(value, float | np.floating):
            return float(f"{value:.6g}") if value == value else None
        return value

    columns = dict.fromkeys(name for row in rows for name in row)
    return encode_delimited({name: [round_cell(row.get(name)) for row in rows] for name in columns})
