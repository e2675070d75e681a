"""The file formats of other programs: the columns that identify each, and its manifest keys.

`mocat data init` drafts these keys, and an error suggests them. Training applies `drop_rows`.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mocat_mlops.data.files.glob_patterns import extract_sample_id

# The variant classes that maftools counts as non-silent.
NON_SILENT_CLASSES = (
    "Missense_Mutation",
    "Nonsense_Mutation",
    "Nonstop_Mutation",
    "Frame_Shift_Del",
    "Frame_Shift_Ins",
    "In_Frame_Del",
    "In_Frame_Ins",
    "Splice_Site",
    "Translation_Start_Site",
)
# The calls that cBioPortal leaves out.
NOT_MUTATED_ROWS = {
    "Mutation_Status": ("None", "Wildtype", "LOH"),
    "Validation_Status": ("Redacted",),
}


@dataclass(frozen=True)
class VendorFormat:
    """The output format of one program, and the manifest keys that read it."""

    title: str  # the format's name in messages
    view_name: str  # the default name of its view
    # For each manifest key, its candidate columns or patterns. A file must match one per key.
    column_choices: Mapping[str, Sequence[str]]
    required_columns: Sequence[str] = ()  # further columns that a file must have
    # Fixed manifest keys. A row rule is included only if the file has its column.
    keys: Mapping[str, Any] = field(default_factory=dict)
    qualifier_columns: Sequence[str] = ()  # columns that distinguish features with the same name

    def match_header(self, header: Collection[str]) -> dict[str, Any] | None:
        """Return the manifest keys for a file with `header`, or None if it has another format."""
        column_by_lower = {name.lower(): name for name in header}
        keys: dict[str, Any] = {}
        for key, choices in self.column_choices.items():
            if key == "sample_columns":
                matches = (
                    pattern
                    for pattern in choices
                    if any(extract_sample_id(name, pattern) for name in header)
                )
            else:
                matches = (
                    column_by_lower[name.lower()]
                    for name in choices
                    if name.lower() in column_by_lower
                )
            keys[key] = next(matches, None)
        if None in keys.values() or not all(
            name.lower() in column_by_lower for name in self.required_columns
        ):
            return None
        for key, setting in self.keys.items():
            if isinstance(setting, dict):
                setting = {
                    column_by_lower[name.lower()]: patterns
                    for name, patterns in setting.items()
                    if name.lower() in column_by_lower
                }
            if setting != {}:
                keys[key] = setting
        return keys


def _build_long_choices(sample: str, feature: str, value: str) -> dict[str, list[str]]:
    """Return the column choices of a long table. Each argument lists names, separated by "|"."""
    choices_by_key = {"sample_column": sample, "feature_column": feature, "value_column": value}
    return {key: choices.split("|") for key, choices in choices_by_key.items() if choices}


_MAXQUANT_FLAGS = (
    "Reverse",
    "Decoy",
    "Potential contaminant",
    "Contaminant",
    "Only identified by site",
)
_FEATURE_COUNTS_COLUMNS = ("Chr", "Start", "End", "Strand", "Length")
_COUNTS_KEYS = {"transform": "counts"}  # Not detectable from values that are fractional or few.
VENDOR_FORMATS = (
    VendorFormat(
        "a MAF",
        "mutations",
        _build_long_choices("Tumor_Sample_Barcode", "Hugo_Symbol|Entrez_Gene_Id", ""),
        ["Variant_Classification"],
        {
            "presence": True,
            "keep_rows": {"Variant_Classification": NON_SILENT_CLASSES},
            "drop_rows": {"Hugo_Symbol": ("Unknown", ""), **NOT_MUTATED_ROWS},
        },
    ),
    VendorFormat(
        "an Olink export",
        "olink",
        _build_long_choices("SampleID|Sample ID|Sample_ID", "Assay|OlinkID|UniProt", "NPX"),
        keys={
            "drop_rows": {
                **dict.fromkeys(["SampleType", "Sample_Type"], "*CONTROL*"),
                "AssayType": "*_ctrl",
            }
        },
        qualifier_columns=["Panel", "OlinkID"],
    ),
    VendorFormat(
        "a long table of cBioPortal's",
        "cna",
        _build_long_choices("Sample_Id", "Hugo_Symbol|Entrez_Gene_Id", "Value"),
        qualifier_columns=["Entrez_Gene_Id"],
    ),
    VendorFormat(
        "MaxQuant's protein groups",
        "proteins",
        {
            "sample_columns": [
                f"{prefix} {{sample}}"
                for prefix in ("LFQ intensity", "Reporter intensity corrected", "Intensity")
            ],
            "id_column": ["Protein IDs", "Majority protein IDs"],
        },
        keys={"drop_rows": dict.fromkeys(_MAXQUANT_FLAGS, "+")},
    ),
    VendorFormat(
        "FragPipe's proteins",
        "proteins",
        {
            "sample_columns": ["{sample} MaxLFQ Intensity", "{sample} Intensity"],
            "id_column": ["Protein"],
        },
        ["Protein ID"],
        {"drop_rows": {"Protein": ("contam_*", "rev_*")}},
    ),
    VendorFormat(
        "GDC's STAR counts",
        "rna",
        _build_long_choices("", "gene_id", "unstranded"),
        ["stranded_first"],
        _COUNTS_KEYS,
    ),
    VendorFormat(
        "Salmon's quantities",
        "rna",
        _build_long_choices("", "Name", "NumReads"),
        ["EffectiveLength"],
        _COUNTS_KEYS,
    ),
    VendorFormat(
        "kallisto's abundances",
        "rna",
        _build_long_choices("", "target_id", "est_counts"),
        keys=_COUNTS_KEYS,
    ),
    VendorFormat(
        "RSEM's results",
        "rna",
        _build_long_choices("", "transcript_id|gene_id", "expected_count"),
        keys=_COUNTS_KEYS,
    ),
    VendorFormat(
        "featureCounts' table",
        "rna",
        {"id_column": ["Geneid"]},
        _FEATURE_COUNTS_COLUMNS,
        _COUNTS_KEYS,
    ),
)


def detect_vendor_format(header: Collection[str]) -> tuple[VendorFormat, dict[str, Any]] | None:
    """Return the first format that matches `header`, with its manifest keys, or None."""
    for vendor in VENDOR_FORMATS:
        if keys := vendor.match_header(header):
            return vendor, keys
    return None
