"""Parsing of TCGA barcodes such as TCGA-OR-A5J1-01A, which give a patient and a sample type."""

import re

BARCODE = re.compile(r"(TCGA[-._]\w\w[-._][A-Z0-9]{4})[-._]([012]\d)(?!\d)", re.IGNORECASE)
BARCODE_TAIL = re.compile(r"[A-Z]?([-._][A-Z0-9]{2,4}){0,3}")
SAMPLE_TYPES = ("tumour", "normal", "control")  # indexed by the type code's first digit
BLOOD_NORMAL_CODE = "10"
LENGTH_WITH_TYPE = 15


def is_barcode(name: str) -> bool:
    """Return whether `name` is exactly the barcode of a sample, portion or aliquot."""
    match = BARCODE.match(name)
    return bool(match and BARCODE_TAIL.fullmatch(name, match.end()))


def get_patient_id(sample: str) -> str | None:
    """Return the patient part of the barcode `sample`, or None if it is not a barcode."""
    match = BARCODE.match(sample)
    return match[1] if match else None


def get_type_code(sample: str) -> str:
    """Return the two-digit sample type of the barcode `sample`, or "" if it is not a barcode."""
    match = BARCODE.match(sample)
    return match[2] if match else ""


def get_type_name(code: str) -> str:
    return SAMPLE_TYPES[int(code[0])]
