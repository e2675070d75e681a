"""Reading PLINK 2 files: a .pgen with its .pvar and .psam."""

from pathlib import Path
from typing import Any

import numpy as np

from mocat_mlops import limits
from mocat_mlops.data.core.cohort import View
from mocat_mlops.data.files.streams import iterate_text_lines, open_binary
from mocat_mlops.data.readers.genotypes.plink import build_plink_variant, build_sample_ids
from mocat_mlops.data.readers.genotypes.variant_selection import VariantSelector
from mocat_mlops.errors import MocatError, PathNotFoundError, import_optional_module

SUFFIXES = (".pgen", ".pvar", ".pvar.zst", ".psam")
MISSING_CODE = -9  # pgenlib's code for a missing genotype


def read_pgen(path: Path, selector: VariantSelector, dosages: bool) -> View:
    """Read the variants that `selector` accepts. `path` is any of the three files.

    With `dosages`, read the dosages, which equal the hard calls where the file has none.
    """
    pgenlib = import_optional_module("pgenlib", "plink", "Reading PLINK 2 files")
    suffix = next(suffix for suffix in SUFFIXES if path.name.lower().endswith(suffix))
    stem = path.name[: -len(suffix)]
    pgen_path = _find_sibling_file(path, stem, ".pgen")
    pvar_path = _find_sibling_file(path, stem, ".pvar", ".pvar.zst", ".bim")
    psam_path = _find_sibling_file(path, stem, ".psam", ".fam")
    samples, origin = build_sample_ids(_read_id_pairs(psam_path), "PLINK 2")
    _check_pvar_size(pvar_path)
    try:
        with pgenlib.PvarReader(bytes(pvar_path)) as pvar_reader:
            has_reference = _has_reference_alleles(pgen_path)
            alleles = _select_alleles(pvar_reader, selector, has_reference, len(samples))
            values = np.empty((len(alleles), len(samples)), np.float32 if dosages else np.int8)
            with pgenlib.PgenReader(bytes(pgen_path), len(samples), pvar=pvar_reader) as reader:
                read_variant = reader.read_dosages if dosages else reader.read
                for row, (variant_index, allele_index) in zip(values, alleles, strict=True):
                    read_variant(variant_index, row, allele_index)
    except RuntimeError as error:
        cause = (
            error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else error
        )
        raise MocatError(
            f"Cannot read {pgen_path} with the variants of {pvar_path.name} and {len(samples):,}"
            f" samples: {str(cause).strip()}"
        ) from error
    return selector.build_view(samples, values.T, origin, MISSING_CODE)


def _find_sibling_file(path: Path, stem: str, *suffixes: str) -> Path:
    """Return the first file in the directory of `path` named `stem` plus one of `suffixes`."""
    for suffix in suffixes:
        candidate = path.with_name(stem + suffix)
        if candidate.is_file():
            return candidate
    raise PathNotFoundError(f"Cannot read {path.with_name(stem + suffixes[0])}: No such file.")


def _read_id_pairs(path: Path) -> list[list[str]]:
    """Return each sample's [family id, individual id]. A file with no header is read as a .fam."""
    id_pairs = []
    has_family_id = True
    for line in iterate_text_lines(path):
        fields = line.split()
        if fields[0] in ("#FID", "#IID"):
            has_family_id = fields[0] == "#FID"
        elif not line.startswith("#"):
            individual_index = 1 if has_family_id else 0
            if len(fields) <= individual_index:
                raise MocatError(f"{path}: the line of '{fields[0]}' has no individual's id.")
            family_id = fields[0] if has_family_id else "0"
            id_pairs.append([family_id, fields[individual_index]])
            limits.check_count(path, len(id_pairs), limits.MAX_SAMPLES, "samples")
    return id_pairs


def _check_pvar_size(path: Path) -> None:
    """Raise if the decompressed .pvar exceeds the limits, as pgenlib loads it all into memory."""
    import pyarrow as pa

    line_count = 0
    byte_count = 0
    try:
        with pa.input_stream(path) as stream:
            while chunk := stream.read(1 << 22):
                line_count += chunk.count(b"\n")
                byte_count += len(chunk)
                limits.check_count(
                    path, line_count, limits.MAX_FEATURES + limits.MAX_SKIPPED_LINES, "lines"
                )
                limits.check_count(path, byte_count, 4 * limits.MAX_DECOMPRESSED_BYTES, "bytes")
    except OSError as error:
        raise MocatError(f"{path}: the file is damaged ({error}).") from error


def _has_reference_alleles(path: Path) -> bool:
    """Return whether the twelfth byte of a .pgen marks its REF alleles as not provisional.

    They are provisional in a file that was converted from a .bed.
    """
    stream, _ = open_binary(path)
    with stream:
        header = stream.read(12)
    return len(header) == 12 and header[2] != 1 and header[11] >> 6 == 1


def _select_alleles(
    pvar_reader: Any, selector: VariantSelector, has_reference: bool, sample_count: int
) -> list[tuple[int, int]]:
    """Return (variant index, allele index) for each ALT allele that `selector` accepts."""
    selected_alleles = []
    for index in range(pvar_reader.get_variant_ct()):
        variant_id = pvar_reader.get_variant_id(index).decode()
        chromosome = pvar_reader.get_variant_chrom(index)
        allele_count = pvar_reader.get_allele_ct(index)
        position = pvar_reader.get_variant_pos(index)
        ref, *alts = (
            pvar_reader.get_allele_code(index, allele_index).decode()
            for allele_index in range(allele_count)
        )
        ids = () if variant_id == "." else variant_id.split(";")
        for allele_index, alt in enumerate(alts, start=1):
            variant = build_plink_variant(
                chromosome.decode(), variant_id, position, alt, ref, has_reference
            )
            if selector.select_variant(ids, variant):
                selected_alleles.append((index, allele_index))
                limits.check_shape(selector.source, sample_count, len(selected_alleles))
    return selected_alleles
