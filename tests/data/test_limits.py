"""Oversized input must be rejected within 20 s of CPU time and 1 GiB of heap."""

import gzip
import resource
import subprocess
import sys
import zipfile
from pathlib import Path

import nibabel
import numpy as np
import openpyxl
import pyarrow as pa
import pytest
from pyarrow import parquet
from support.commands import BIN_DIRECTORY, build_subprocess_env

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the resource limits require Linux")


def write_oversized_gzip(prefix, repeated_bytes):
    """Write a gzip file that decompresses to `prefix` and 16 GiB of `repeated_bytes`."""
    member = gzip.compress(repeated_bytes * ((16 << 20) // len(repeated_bytes)))
    Path("v.csv.gz").write_bytes(gzip.compress(prefix) + member * 1024)


def write_oversized_workbook():
    with (
        zipfile.ZipFile("v.xlsx", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("xl/worksheets/sheet1.xml", "w") as sheet,
    ):
        for _ in range(65):
            sheet.write(bytes(16 << 20))


def write_sparse_workbook():
    workbook = openpyxl.Workbook()
    workbook.active["A1"] = workbook.active["XFD1048576"] = 1
    workbook.save("v.xlsx")


def write_oversized_parquet():
    parquet.write_table(pa.table({"sample": pa.nulls(6_000_000, pa.int8())}), "v.parquet")


def write_oversized_plink():
    Path("v.fam").write_text("".join(f"0 s{index} 0 0 0 0\n" for index in range(50_000)))
    Path("v.bim").write_text("".join(f"1 rs{index} 0 1 A G\n" for index in range(50_000)))
    Path("v.bed").touch()


def write_oversized_image():
    header = nibabel.Nifti1Header()
    header.set_data_shape((2000, 2000, 2000))
    Path("v").mkdir()
    Path("v/s0.nii").write_bytes(header.binaryblock + bytes(4))


def write_too_many_classes():
    lines = [f"s{index},c{index}" for index in np.arange(500)]
    Path("labels.csv").write_text("\n".join(["sample,label", *lines]))
    Path("v.csv").write_text("\n".join(["sample,a", *lines]).replace(",c", ","))


CASES = {
    "line": (lambda: write_oversized_gzip(b"sample,a\ns0,", b"1"), "limit of 64 MiB"),
    "open quote": (lambda: write_oversized_gzip(b'sample,a\ns0,"1\n', b"s,1\n"), "never closed"),
    "blank lines": (lambda: write_oversized_gzip(b"", b"\n"), "blank lines than the limit"),
    "unpacked": (
        lambda: write_oversized_gzip(
            b"sample,a\n" + b"".join(b"s%d,1\n" % index for index in range(200)), b"\n"
        ),
        "300 times",
    ),
    "samples": (
        lambda: write_oversized_gzip(
            b"sample,a\n" + b"".join(b"s%d,1\n" % index for index in range(200)), b",\n"
        ),
        "samples than",
    ),
    "features": (lambda: Path("v.csv").write_text("sample" + ",a" * 6_000_000), "5,000,000"),
    "workbook": (write_oversized_workbook, "once unpacked"),
    "sheet": (write_sparse_workbook, "limit"),
    "parquet": (write_oversized_parquet, "rows than the limit"),
    "values": (write_oversized_plink, "values than the limit"),
    "voxels": (write_oversized_image, "voxels than the limit"),
    "classes": (write_too_many_classes, "limit of 100 classes"),
    "manifest": (
        lambda: Path("cohort.yaml").write_text("#" * (2 << 20)),
        "manifest than the limit",
    ),
}


def set_resource_limits():
    resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
    resource.setrlimit(resource.RLIMIT_CPU, (20, 20))


@pytest.mark.parametrize("case", CASES)
def test_input_over_a_limit_is_rejected_within_resource_limits(case):
    write_input, message = CASES[case]
    Path("labels.csv").write_text("sample,label\ns0,a\n")
    write_input()
    command = [BIN_DIRECTORY / "mocat", "data", "check", "."]
    # pyarrow's default allocator reserves a gigabyte that it does not use.
    env = build_subprocess_env(ARROW_DEFAULT_MEMORY_POOL="system", OMP_NUM_THREADS="1")
    process = subprocess.run(
        command,
        env=env,
        preexec_fn=set_resource_limits,
        capture_output=True,
        text=True,
        check=False,
    )
    assert (process.returncode, process.stdout) == (1, "")
    assert message in process.stderr
    assert "Traceback" not in process.stderr
