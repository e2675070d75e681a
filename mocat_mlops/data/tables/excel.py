"""Convert an xlsx sheet to CSV text, so that the rules for delimited text apply to it."""

import csv
import io
import re
import zipfile
import zlib
from typing import IO, Any
from xml.etree import ElementTree

from python_calamine import CalamineError, CalamineWorkbook, CellError, SheetVisibleEnum

from mocat_mlops import limits
from mocat_mlops.data.tables.number_format import NumberFormat, format_cell
from mocat_mlops.errors import MocatError, format_list, format_suggestion

FORMULA = re.compile(
    rb"<(?:\w+:)?c\b([^>]*)>\s*<(?:\w+:)?f\b(?:[^>]*/>|[^>]*>[^<]*<[^>]*>)\s*"
    rb"(?:<(?:\w+:)?v\b[^>/]*>([^<]*))?"
)


def convert_sheet_to_csv(
    stream: IO[bytes], source: str, sheet_name: str | None, notation: NumberFormat
) -> io.BytesIO:
    """Return the sheet `sheet_name` as UTF-8 CSV. By default, the only sheet that has a table."""
    try:
        with zipfile.ZipFile(stream) as archive:
            size = sum(member.file_size for member in archive.infolist())
            limits.check_count(source, size, limits.MAX_DECOMPRESSED_BYTES, "bytes, once unpacked,")
            _check_cell_ranges(archive, source)
            stream.seek(0)
            sheet = _select_sheet(CalamineWorkbook.from_filelike(stream), source, sheet_name)
            _check_formulas(archive, sheet.name, source)
    except (
        ElementTree.ParseError,
        KeyError,
        CalamineError,
        zipfile.BadZipFile,
        RuntimeError,
        EOFError,
        zlib.error,
        OSError,
        ValueError,
    ) as error:
        raise MocatError(f"{source}: it cannot be read as an xlsx workbook ({error}).") from error
    text = io.StringIO()
    csv.writer(text).writerows(
        [_to_csv_field(cell, notation) for cell in row] if row.count("") < len(row) else ()
        for row in sheet.iter_rows(preserve_errors=True)
    )
    return io.BytesIO(text.getvalue().encode())


def _check_cell_ranges(archive: zipfile.ZipFile, source: str) -> None:
    """Check the declared cell range of each sheet against the size limit.

    A sheet is loaded as a dense rectangle, so a single distant cell could take gigabytes.
    """
    for name in archive.namelist():
        if name.startswith("xl/worksheets/") and name.endswith(".xml"):
            with archive.open(name) as sheet:
                match = re.search(rb'<dimension ref="\w+:([A-Z]{1,3})(\d{1,7})"', sheet.read(4096))
            if match:
                column_letters = match[1]
                row_count = int(match[2])
                # Column letters are base-26 digits, with A (byte 65) as 1.
                column_count = sum(
                    26**power * (letter - 64)
                    for power, letter in enumerate(reversed(column_letters))
                )
                description = f"cells, up to {column_letters.decode()}{row_count},"
                limits.check_count(
                    source, column_count * row_count, limits.MAX_TEXT_CELLS, description
                )


def _check_formulas(archive: zipfile.ZipFile, sheet_name: str, source: str) -> None:
    """Raise if a formula has no cached value, because it would be read as empty or as 0.

    Libraries that write formulas do not evaluate them.
    """
    workbook = ElementTree.fromstring(archive.read("xl/workbook.xml"))
    relationships = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    target_by_id = {element.attrib["Id"]: element.attrib["Target"] for element in relationships}
    attributes_by_sheet = {
        element.attrib["name"]: element.attrib for element in workbook.iterfind(".//{*}sheet")
    }
    sheet_attributes = attributes_by_sheet[sheet_name]
    (relationship_id,) = (sheet_attributes[key] for key in sheet_attributes if key.endswith("}id"))
    sheet_path = "xl/" + target_by_id[relationship_id].removeprefix("/").removeprefix("xl/")
    sheet_xml = archive.read(sheet_path)
    # A pattern that starts with a literal is found ten times as fast.
    if not re.search(rb"f(?<=[<:]f)[ >/]", sheet_xml):
        return
    # XlsxWriter stores 0, and requests a full recalculation when the workbook is opened.
    is_stale = any(
        element.get("fullCalcOnLoad") in ("1", "true") for element in workbook.iterfind("{*}calcPr")
    )
    for match in FORMULA.finditer(sheet_xml):
        attributes, cached_value = match.groups(b"")
        if (is_stale and cached_value == b"0") or not (cached_value or b't="str"' in attributes):
            address = b"".join(re.findall(rb'\br="(\w+)"', attributes)).decode()
            raise MocatError(
                f"{source}: cell {address} of sheet '{sheet_name}' is a formula with no stored"
                " value. Open the workbook in a spreadsheet program and save it, or write values"
                " instead."
            )


def _to_csv_field(cell: object, notation: NumberFormat) -> object:
    if type(cell) is float and not cell.is_integer():
        return cell if notation.decimal == "." else notation.format_number(cell)
    return cell.value if isinstance(cell, CellError) else format_cell(cell)


def _select_sheet(workbook: CalamineWorkbook, source: str, sheet_name: str | None) -> Any:
    """Return the sheet `sheet_name`, or by default the only visible sheet that holds a table."""
    if sheet_name and sheet_name not in workbook.sheet_names:
        advice = format_suggestion(sheet_name, workbook.sheet_names)
        raise MocatError(f"{source}: no sheet '{sheet_name}'. {advice}")
    visible_names = [
        sheet.name
        for sheet in workbook.sheets_metadata
        if sheet.visible == SheetVisibleEnum.Visible
    ]
    names = [sheet_name] if sheet_name else visible_names
    sheets = (workbook.get_sheet_by_name(name, load_merged_cells=False) for name in names)
    # A sheet of one column holds notes, not a table.
    tables = [sheet for sheet in sheets if sheet.width > 1 or len(names) == 1]
    if len(tables) > 1:
        table_names = format_list(sheet.name for sheet in tables)
        raise MocatError(
            f"{source}: several sheets hold a table ({table_names})."
            " Name one with `sheet` in a manifest, or save it alone."
        )
    if not tables or not tables[0].width:
        raise MocatError(f"{source}: the workbook holds no table.")
    return tables[0]
