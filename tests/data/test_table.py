"""Reading a table from delimited text, Parquet and Excel, including malformed files."""

import csv
import gzip
import io
from pathlib import Path
from unittest.mock import patch

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mocat_mlops.data.core.name_matching import NameIndex
from mocat_mlops.data.core.sample_matrix import concatenate_blocks
from mocat_mlops.data.tables import delimited, numeric_fast_path, parquet
from mocat_mlops.data.tables.grid import Layout
from mocat_mlops.data.tables.number_format import NumberFormat, build_string_array
from mocat_mlops.data.tables.numeric_fast_path import WideRowParser
from mocat_mlops.data.tables.orientation import ExpectedNames
from mocat_mlops.data.tables.table import Table
from mocat_mlops.errors import MocatError

CLEAN_CSV = "sample,a,b\n007,1.5,\nNA,-2,3e2\n"
# Arguments of `Expected`: the sample ids in training, and the feature names in scoring.
NAME_HINTS = [{"samples": NameIndex(["007", "NA"])}, {"features": NameIndex(["a", "b"])}]
SHARED_DIRECTORY_SETTINGS = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.fixture(autouse=True)
def fast_path_for_small_files(monkeypatch):
    monkeypatch.setattr(numeric_fast_path, "SMALL_CHUNK_BYTES", 0)


def read_table(content, name_hints=None, **layout):
    """Write `content` to a file, and return its feature names, sample ids and values."""
    Path("t").write_bytes(content if isinstance(content, bytes) else content.encode())
    table = Table(Path("t"), Layout(**layout), ExpectedNames(**name_hints or {}))
    columns = {
        column_index: name
        for column_index, name in table.get_data_columns().items()
        if name != "note"
    }
    return list(columns.values()), *concatenate_blocks(table.iter_matrices(list(columns)), "t")


def build_workbook(*sheets):
    """Return the bytes of an Excel file with one sheet for each list of rows in `sheets`."""
    workbook = openpyxl.Workbook()
    buffer = io.BytesIO()
    for sheet_index, rows in enumerate(sheets):
        sheet = workbook.create_sheet(f"s{sheet_index}")
        for row in rows:
            sheet.append(row)
    workbook.save(buffer)
    return buffer.getvalue()


def build_frame():
    return pd.DataFrame({"a": [1.5, -2], "b": [None, 300]}, ["007", "NA"])


@pytest.mark.parametrize("name_hints", NAME_HINTS)
@pytest.mark.parametrize(
    "content",
    [
        CLEAN_CSV,
        CLEAN_CSV.rstrip(),
        "\ufeff" + CLEAN_CSV.replace("\n", "\r\n"),
        CLEAN_CSV.replace("\n", "\r"),
        CLEAN_CSV.replace(",", "\t"),
        CLEAN_CSV.replace(",", ";"),
        CLEAN_CSV.replace(",", ";").replace(".", ","),
        CLEAN_CSV.replace(",", "\t").replace(".", ","),
        CLEAN_CSV.replace("1.5", '"1,5"'),
        "sep=;\n" + CLEAN_CSV.replace(",", ";"),
        "\n" + CLEAN_CSV.replace("\n", "\n\n") + ",,\n  \n",
        "Table S1: expression\n\n" + CLEAN_CSV,
        "Table S1,,\nExported,2020-01-01,\n,,\n" + CLEAN_CSV,
        "Wave 2, final, checked\n" + CLEAN_CSV.replace(",", ";"),
        "# made by a script, with commas, three\n" + CLEAN_CSV,
        CLEAN_CSV.replace("\n", ",\n"),
        "sample,a,b\n007,1.5,,\nNA,-2,3e2,\n",
        "sample,a,b,\n007,1.5,\nNA,-2,3e2\n",
        ",,,\n,sample,a,b\n,007,1.5,\n,NA,-2,300\n",
        '"","a","b"\n"007",1.5,NA\n"NA",-2,300\n',
        '"a"\t"b"\n"007"\t1.5\tNA\n"NA"\t-2\t300\n',
        '"a" "b"\n"007" 1.5 NA\n"NA" -2 300\n',
        '"sample","a","b"\n"1","007",1.5,NA\n"2","NA",-2,300\n',
        ",Patient ID,a,b\n0,007,1.5,\n1,NA,-2,300\n",
        "MRN,a,b\n007,1.5,[Not Available]\nNA,−2,300\n",
        " Sample , a, b \n007 , 1.5,#N/A\nNA,-2 ,300\n",
        "sample, a, b\n007, 1.5, NONE\nNA, -2, 300\n",
        "sample,a,b\n007,1.5, \nNA,-2,300\n",
        "a,sample,b\n1.5,007,.\n-2,NA,300\n",
        "sample,a,b,note\n007,1.5,,café\nNA,-2,300,\n".encode("cp1252"),
        ",007,NA\na,1.5,-2\nb,,300\n",
        "sample,007,NA\na,1.5,-2\nb,,300\n",
        "007\tNA\na\t1.5\t-2\nb\tNA\t300\n",
        "gene;description;007;NA\na;first;1,5;-2\nnote;x;low;high\nb;second;;300\n",
        "Hugo_Symbol,Entrez_Gene_Id,007,NA\na,11,1.5,-2\nb,12,,300\n",
        ",patient_no,a,b\n7,007,1.5,\n2,NA,-2,300\n",
        "X,sample,a,b\n1,007,1.5,\n2,NA,-2,300\n",
        "id a b\n007 1.5 NA\nNA -2 300\n",
        "#Patient,x,y\n#STRING,NUMBER,NUMBER\nPATIENT_ID,a,b\n007,1.5,\nNA,-2,300\n",
        "#OTU ID\t007\tNA\na\t1.5\t-2\nb\t\t300\n",
        ",,007,NA\na,first,1.5,-2\nb,second,,300\n",
        ",gene,007,NA\n9,a,1.5,-2\n4,b,,300\n",
        "gene,007,NA,Mean,symbol\na,1.5,-2,0,x\nb,,300,300,y\n",
        "007,NA,gene\n1.5,-2,a\n,300,b\n",
        '!Series_title\t"x"\n!Sample_title\tx\ty\n!series_matrix_table_begin\n'
        "ID_REF\t007\tNA\na\t1.5\t-2\nb\tnull\t300\n!series_matrix_table_end\n",
        gzip.compress(CLEAN_CSV.encode(), mtime=0),
        pytest.param(build_frame().to_parquet(), id="parquet"),
        pytest.param(build_frame().T.to_parquet(), id="parquet transposed"),
        pytest.param(
            build_frame().astype(str).reset_index(names="id").to_parquet(), id="parquet text"
        ),
        pytest.param(
            build_workbook(
                [["Notes"]],
                [["Title"], [], ["sample", "a", "b"], ["007", 1.5, "#N/A"], ["NA", -2, 300]],
            ),
            id="xlsx",
        ),
    ],
)
def test_every_serialisation_reads_as_the_same_table(content, name_hints):
    columns, samples, values = read_table(content, name_hints)
    assert (columns, samples) == (["a", "b"], ["007", "NA"])
    np.testing.assert_array_equal(values, [[1.5, np.nan], [-2, 300]])


@pytest.mark.parametrize("decimal_mark", ".,")
def test_decimal_mark_is_detected_after_many_integer_rows(decimal_mark):
    integer_rows = "".join(f"s{index};1\n" for index in range(150))
    assert read_table(f"id;a\n{integer_rows}z;0{decimal_mark}5\n")[2][-1] == 0.5


@pytest.mark.parametrize("header", ["sample,P1,C3", '"P1","C3"'])
def test_orientation_is_detected_with_late_features_and_a_sample_named_like_one(header):
    rows = "".join(f"C{index},{index},0\n" for index in range(400, 0, -1))
    name_hints = {"features": NameIndex(["C1", "C2", "C3", "C4"]), "min_feature_count": 2}
    columns, samples, values = read_table(f"{header}\n{rows}", name_hints)
    assert (columns[0], samples, values[0].tolist()) == ("C4", ["P1", "C3"], [4, 3, 2, 1])


def test_single_sample_column_is_read_and_requires_a_header():
    assert read_table('"P1"\n"a"\t3.5\n"b"\t4\n', NAME_HINTS[1])[:2] == (["a", "b"], ["P1"])
    with pytest.raises(MocatError, match="first row is feature 'a'"):
        read_table("a\t3\nb\t4\n", NAME_HINTS[1] | {"min_feature_count": 2})


def test_header_keyword_in_a_data_row_does_not_make_it_the_header():
    assert read_table("var,P1,P2\na,41,52\nlabel,1,2\nb,21,22\n", NAME_HINTS[1])[:2] == (
        ["a", "b"],
        ["P1", "P2"],
    )
    assert read_table("pid,a,note\np1,40,blood\np2,50,sample\n")[1] == ["p1", "p2"]


@pytest.mark.parametrize(
    ("content", "expected_ids"),
    [
        (",sample_weight,a\n101,7,1\n102,9,1\n", ["101", "102"]),
        (",sex,a\n101,M,1\n", ["101"]),
        ("age,patient_code,a\n50,P1,1\n", ["P1"]),
    ],
)
def test_covariate_is_not_selected_as_the_id_column(content, expected_ids):
    Path("t").write_text(content)
    assert (
        Table(Path("t"), expected=ExpectedNames(features={"a"})).read_sample_ids() == expected_ids
    )


def test_sample_column_is_not_classified_as_an_annotation():
    assert read_table("g,P1,P2\na,lost,1\nb,lost,2\n", NAME_HINTS[1], missing=("lost",))[1] == [
        "P1",
        "P2",
    ]
    assert read_table("g,P1,P2\na,1,2\nsite,x,NA\ntx,y,NA\n", NAME_HINTS[1])[1] == ["P1", "P2"]


def test_row_numbers_are_ids_only_without_another_candidate_column():
    name_hints = {"samples": {"1", "2", "3"}}
    rows = "1,3,0.5\n2,1,0.5\n3,2,0.5\n"
    assert read_table(f",subj_no,a\n{rows}", name_hints)[:2] == (["a"], ["3", "1", "2"])
    assert read_table(",a\n1,0.5\n2,0.5\n", name_hints)[1] == ["1", "2"]
    with pytest.raises(MocatError, match="first column or in 'animal'"):
        read_table(f",animal,a\n{rows}", name_hints)
    range_indexed_frame = pd.DataFrame(
        {"count": [7, 9], "a": 1.5}, pd.RangeIndex(101, 103, name="mrn")
    )
    assert read_table(range_indexed_frame.to_parquet(), NAME_HINTS[1])[1] == ["101", "102"]


def test_numeric_ids_are_formatted_as_integers():
    sample_ids = [7, 2**40 + 1]
    tables = [build_workbook([["sample", "a"], *([sample_id, 1] for sample_id in sample_ids)])]
    tables += [
        pd.DataFrame({"sample": np.array(sample_ids, dtype), "a": 1}).to_parquet()
        for dtype in (int, float)
    ]
    assert [read_table(table)[1] for table in tables] == [["7", "1099511627777"]] * 3


@pytest.mark.parametrize(
    ("content", "layout", "expected"),
    [
        ("x,y\nid,a\nalias,b\ns,1\n", {"skip_rows": (1, 3)}, [[1]]),
        ("w,x\ny,z\nid,a\ns,1\n", {"skip_rows": 2}, [[1]]),
        ("id,a,b\ns,-999.0,lost\n", {"missing": ("-999", "lost")}, [[np.nan, np.nan]]),
        ("id,a\ns,-Inf\n", {"missing": ("-inf",)}, [[np.nan]]),
        ("id\ta\ns\t1,234\n", {"decimal": ","}, [[1.234]]),
        ('id,a,b\ns,"1,234","1,234.5"\n', {"decimal": "."}, [[1234, 1234.5]]),
        ("id;a\ns;1.234\n", {"decimal": ","}, [[1234]]),
        ("id;a\ns;1,234\n", {}, [[1.234]]),
        ("id;a;b\ns;1.234;2.000\n", {}, [[1.234, 2]]),
        ("id,a,b\ns,TRUE,false\n", {}, [[1, 0]]),
        ("id,site,a\ns,7,1\n", {"annotation_columns": ("Site",)}, [[1]]),
        ("id,a,b,a,a\ns,1,5,,3\n", {"repeated_features": "mean"}, [[2, 5]]),
        ("g,s\na,1\nb,2\n", {"orientation": "samples_in_columns"}, [[1, 2]]),
        (build_workbook([["id", "a"], ["s", 1]], [["id", "a"], ["s", 2]]), {"sheet": "s1"}, [[2]]),
    ],
    ids=range(14),
)
def test_layout_options_are_applied(content, layout, expected):
    _, samples, values = read_table(content, **layout)
    assert samples == ["s"]
    np.testing.assert_array_equal(values, np.array(expected, np.float32))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("sample,a\n", "no rows"),
        (pytest.param(build_frame()[:0].to_parquet(), "no rows", id="parquet")),
        ("a,b\n1.5,1\n", "no 'sample' column"),
        ("007,1.5,2\nNA,3,4\n", "first row is sample '007'"),
        ("sample,a,b\nx,1,2\ny,3,high\n", "column 'b' has the text 'high' for sample 'y'"),
        (",007,NA\na,1,2\nb,high,3\n", "row 'b' has the text 'high' for sample '007'"),
        ("sample,a\nx,1\ny,-inf\n", "column 'a' has an infinite value for sample 'y'"),
        ("sample,a\nx,1e39\n", "infinite"),
        ("sample,a\nx,1\nx ,2\n", "duplicate sample id 'x'"),
        (",007,007\na,1,2\n", "duplicate sample id '007'"),
        ("sample,a\nx,1\n,2\n", "row 2 has no sample id"),
        ("sample,a,b\nx,1\n", "has 2 cells, but the header has 3"),
        ("sample,a\nx,1,2\ny,3,4\n", "which column lacks a name"),
        ("a,b,\nx,1,2\ny,3,4\n", "header may be shifted"),
        ('sample,a\nx,1\n"y,2\nz,3\n', "never closed"),
        ('sample,a\nx,1\n"y,2\n"z,3\n', "stray quote"),
        ('sample,a\nx,"1,234"\ny,5\n', "thousands"),
        ("sample;a\nx;1.234\ny;5\n", "thousands"),
        ("sample;a\nx;1,5\ny;1.234,5\n", "the text '1.234,5'"),
        ("sample;a\nx;1,5\ny;2.5\n", "the text '2.5'"),
        (",NA,007\nNA,1,2\n007,3,4\n", "could be either"),
        (CLEAN_CSV.encode("utf-16"), "UTF-8"),
        ("sample,a\né,1\n".encode("latin-1"), "UTF-8"),
        (gzip.compress(CLEAN_CSV.encode(), mtime=0)[:-12], "damaged"),
        pytest.param(build_workbook([["id", "a"]], [["id", "b"]]), "several sheets", id="sheets"),
        pytest.param(
            build_workbook([["id", "a"], ["x", "#DIV/0!"]]), "text '#DIV/0!'", id="xlsx error"
        ),
    ],
)
def test_errors_name_the_cause(content, message):
    with pytest.raises(MocatError, match=message):
        read_table(content, NAME_HINTS[0])


def encode_delimited(rows, delimiter=",", decimal=".", line_ending="\n"):
    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter=delimiter, lineterminator=line_ending)
    for row in rows:
        writer.writerow(
            repr(cell).replace(".", decimal) if type(cell) is float else cell for cell in row
        )
    return buffer.getvalue().encode()


ENCODER_BY_FORMAT = {
    "csv": encode_delimited,
    "tsv": lambda rows: encode_delimited(rows, "\t", line_ending="\r\n"),
    "mac": lambda rows: encode_delimited(rows, line_ending="\r"),
    "european": lambda rows: encode_delimited([["Titel"], *rows], ";", ","),
    "gzip": lambda rows: gzip.compress(encode_delimited(rows)),
    "parquet": lambda rows: pd.DataFrame(rows[1:], columns=rows[0]).to_parquet(row_group_size=3),
    "xlsx": lambda rows: build_workbook(rows),
}
SAMPLE_ID_STRATEGY = st.text('xy7 ,;"é', min_size=1, max_size=6).map(str.strip).filter(bool)
CELL_STRATEGY = st.none() | st.floats(width=32, allow_nan=False, allow_infinity=False)


@pytest.mark.parametrize("file_format", ENCODER_BY_FORMAT)
@settings(SHARED_DIRECTORY_SETTINGS, max_examples=60)
@given(
    rows=st.dictionaries(
        SAMPLE_ID_STRATEGY, st.tuples(CELL_STRATEGY, CELL_STRATEGY), min_size=1, max_size=12
    ),
    transposed=st.booleans(),
    chunk_bytes=st.integers(1, 200),
    min_columns=st.sampled_from([1, 500]),
    is_scoring=st.booleans(),
)
def test_table_round_trips_for_any_chunk_size(
    file_format, rows, transposed, chunk_bytes, min_columns, is_scoring
):
    lines = [["sample", "a", "b", "c"], *([sample, 0.5, *row] for sample, row in rows.items())]
    content = ENCODER_BY_FORMAT[file_format](
        list(map(list, zip(*lines, strict=True))) if transposed else lines
    )
    with (
        patch.multiple(delimited, CHUNK_BYTES=chunk_bytes, HEADER_BYTES=chunk_bytes),
        patch.object(numeric_fast_path, "MIN_COLUMNS", min_columns),
        patch.object(parquet, "VALUES_PER_BATCH", chunk_bytes // 8),
    ):
        name_hints = {"features": NameIndex("abc")} if is_scoring else {"samples": NameIndex(rows)}
        columns, samples, values = read_table(content, name_hints)
    assert (columns, samples) == (["a", "b", "c"], list(rows))
    np.testing.assert_array_equal(values[:, 1:], np.array(list(rows.values()), np.float32))


@SHARED_DIRECTORY_SETTINGS
@given(st.lists(st.text('a,"\r\n', max_size=6), min_size=1, max_size=8), st.integers(1, 40))
def test_free_text_shifts_no_row_for_any_chunk_size(notes, chunk_bytes):
    rows = [
        ["sample", "note", "a"],
        *([f"s{index}", note, float(index)] for index, note in enumerate(notes)),
    ]
    with patch.multiple(delimited, CHUNK_BYTES=chunk_bytes, HEADER_BYTES=chunk_bytes):
        _, samples, values = read_table(encode_delimited(rows, line_ending="\r\n"))
    assert list(zip(samples, values[:, 0], strict=True)) == [(row[0], row[2]) for row in rows[1:]]


def read_values_or_error(content, use_fast_path):
    """Return the sample ids and values of `content` (NaN as -7), or the error message."""
    with patch.object(numeric_fast_path, "MIN_COLUMNS", 1 if use_fast_path else 10**9):
        try:
            _, samples, values = read_table(content)
        except MocatError as error:
            return str(error)
    return samples, np.nan_to_num(values, nan=-7).tolist()


@pytest.mark.parametrize("column_count", [2, 600])
@pytest.mark.parametrize("code", ["-99,9", "9,999", "n2"])
def test_custom_missing_code_applies_in_narrow_and_wide_files(column_count, code):
    header = ";".join(["sample", *(f"f{index}" for index in range(column_count))])
    Path("t.csv").write_text(f"{header}\na;{code}{';1,5' * (column_count - 1)}\n")
    table = Table(Path("t.csv"), Layout(missing=(code,)))
    np.testing.assert_array_equal(
        next(table.iter_matrices(range(1, column_count + 1))).values[0, :2], [np.nan, 1.5]
    )


def test_decimal_comma_code_is_matched_numerically_unless_ambiguous():
    notation = NumberFormat(("-99,9", "1,000"))
    assert notation.non_numeric_missing_tokens == ["1,000"]
    masked_values = notation.mask_sentinels(np.float32([-99.9, 1, 1000]))
    np.testing.assert_array_equal(masked_values, [np.nan, 1, 1000])


@pytest.mark.parametrize("ending", ["", "\n", ",,\n"])
@pytest.mark.parametrize("column_count", [2, 600])
def test_float32_midpoints_round_as_in_numpy_in_every_parser(column_count, ending):
    lower_values = np.random.default_rng(0).normal(size=(20, column_count)).astype(np.float32)
    midpoints = pd.DataFrame(
        (lower_values.astype(float) + np.nextafter(lower_values, 9)) / 2
    ).add_prefix("f")
    Path("t.csv").write_text(
        midpoints.add_prefix("s", axis=0).to_csv(index_label="sample") + ending
    )
    values = concatenate_blocks(
        Table(Path("t.csv")).iter_matrices(range(1, column_count + 1)), "t"
    ).values
    np.testing.assert_array_equal(values, midpoints.to_numpy(np.float32))


MIXED_COLUMNS_TEXT = 'sample,a,sex,note,b,stage\nx,1.5,F,,NA,"II"\r\n"y",-2,"M","a b",3e2,\n'


def read_mixed_columns(text, min_columns):
    """Return the text and the numbers of some columns, by either parser, or the error message."""
    Path("t.csv").write_bytes(text.encode())
    with patch.object(numeric_fast_path, "MIN_COLUMNS", min_columns):
        try:
            batches = list(Table(Path("t.csv")).grid.iter_batches([0, 5, 2], [4, 1]))
        except MocatError as error:
            return str(error)
    return [(batch.text, np.nan_to_num(batch.values, nan=-7).tolist()) for batch in batches]


def test_fast_path_parses_text_between_the_numbers():
    chunk = MIXED_COLUMNS_TEXT.partition("\n")[2].encode()
    text, values = WideRowParser(",", 6, [0, 5, 2], [4, 1]).parse_chunk(chunk, NumberFormat())
    assert text == [["x", "y"], ["II", ""], ["F", "M"]]
    np.testing.assert_array_equal(values, [[np.nan, 1.5], [300, -2]])


@settings(SHARED_DIRECTORY_SETTINGS, max_examples=150)
@given(
    st.lists(
        st.tuples(st.integers(26, len(MIXED_COLUMNS_TEXT)), st.text(',"\r\n 1N', max_size=3)),
        max_size=3,
    )
)
def test_both_parsers_agree_on_text_between_the_numbers(replacements):
    text = MIXED_COLUMNS_TEXT
    for offset, replacement in replacements:
        text = text[:offset] + replacement + text[offset + 1 :]
    assert read_mixed_columns(text, 1) == read_mixed_columns(text, 10**9)


def test_fast_path_parses_r_and_excel_output():
    chunk = b'1,"a,b",x,1.5,NA,"y"\r\n2,c,,,"2",\r\n'
    (samples,), values = WideRowParser(",", 6, [1], [4, 3]).parse_chunk(chunk, NumberFormat())
    assert samples == ["a,b", "c"]
    np.testing.assert_array_equal(values, [[np.nan, 1.5], [2, np.nan]])


@settings(SHARED_DIRECTORY_SETTINGS, max_examples=400)
@given(
    st.sampled_from(
        [
            ("sample,a,b", '007,1.5,\n"NA",-2,3e2\r\nz,NA,4\n'),
            ("note,sample,note,a,b,note", 'x,007,,1.5,,"y"\n,"NA",y,-2,3e2,\r\n,z,,NA,4,x'),
        ]
    ),
    st.lists(st.tuples(st.integers(0, 42), st.text(',"\r\n\t 1.e+N', max_size=3)), max_size=3),
    st.sampled_from(",\t;"),
)
def test_fast_path_agrees_with_the_general_parser(table, edits, delimiter):
    header, rows = table
    for offset, replacement in edits:
        rows = rows[:offset] + replacement + rows[offset + 1 :]
    text = f"{header}\n{rows}".replace(",", delimiter)
    assert read_values_or_error(text, use_fast_path=True) == read_values_or_error(
        text, use_fast_path=False
    )


INTACT_ROWS = [
    ["sample", "aa", "bb", "cc"],
    *(
        [
            f"s{row_index}x",
            *(10101 * (10 + 3 * row_index + column_index) + 0.5 for column_index in range(3)),
        ]
        for row_index in range(6)
    ),
]


@pytest.mark.parametrize("file_format", ENCODER_BY_FORMAT)
@settings(SHARED_DIRECTORY_SETTINGS, max_examples=150)
@given(
    relative_offset=st.floats(0, 1),
    replacement=st.binary(max_size=3) | st.text(',;"\t\r\n', max_size=2).map(str.encode),
    deleted_count=st.integers(0, 2),
    is_scoring=st.booleans(),
)
def test_corruption_raises_an_error_or_moves_no_value(
    file_format, relative_offset, replacement, deleted_count, is_scoring
):
    content = ENCODER_BY_FORMAT[file_format](INTACT_ROWS)
    header = INTACT_ROWS[0]
    offset = int(relative_offset * len(content))
    expected = {
        (row[0], name): cell
        for row in INTACT_ROWS[1:]
        for name, cell in zip(header, row, strict=True)
    }
    sample_ids = {row[0] for row in INTACT_ROWS[1:]}
    name_hints = {"features": NameIndex(header[1:])} if is_scoring else {"samples": sample_ids}
    try:
        columns, samples, values = read_table(
            content[:offset] + replacement + content[offset + deleted_count :], name_hints
        )
    except MocatError:
        return
    # A changed digit may go undetected, but no value may move to another cell.
    for sample, row in zip(samples, values.tolist(), strict=True):
        for name, value in zip(columns, row, strict=True):
            if (sample, name) in expected and value in expected.values():
                assert value == expected[sample, name]


def test_explicit_decimal_comma_does_not_reparse_numeric_cells():
    """Check cells that the reader or a spreadsheet has already parsed as numbers."""
    name_hints = {"samples": NameIndex(["x", "y", "z"])}
    for content in (
        "gene;x;y;z\na;1,234;<LOD;2,5\n",
        build_workbook([["sample", "a"], ["x", 1.234], ["y", 0], ["z", "2,5"]]),
    ):
        *_, values = read_table(content, name_hints, decimal=",", not_detected="0")
        assert values.ravel() == pytest.approx([1.234, 0, 2.5])


def test_decimal_mark_is_detected_among_categories_with_samples_in_columns():
    def read_bmi_values(row):
        Path("t").write_text(f"name;x;y\nsex;m;f\nbmi;{row}\n")
        table = Table(Path("t"), expected=ExpectedNames(NameIndex("xy")), keep_text=True)
        return concatenate_blocks(table.iter_matrices([2]), "t").values.ravel().tolist()

    assert read_bmi_values("21,5;24") == read_bmi_values("21.5;24") == [21.5, 24]
    with pytest.raises(MocatError, match="could be a fraction or thousands"):
        read_bmi_values("1.200;950")


@pytest.mark.parametrize(
    "cell",
    ["-1.5", " 2e-3 ", "+.5", "5.", "1e999", "", "NA", "-99", "-nan", "0x1", "1_0", "1,5", "<0.1"],
)
def test_plain_cells_are_parsed_as_by_the_general_rules(cell):
    notation = NumberFormat(("-99",))
    values, invalid_text = notation.parse_columns([build_string_array(["0.1", cell])])
    # TRUE needs the general rules.
    general_values, general_invalid_text = notation.parse_columns([pa.array(["TRUE", cell])])
    np.testing.assert_array_equal(values[:, 0], [np.float32(0.1), general_values[1, 0]])
    assert (invalid_text is None) == (general_invalid_text is None)
