"""Reading genotypes from VCF and BCF files."""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mocat_mlops import limits
from mocat_mlops.data.core.cohort import View
from mocat_mlops.data.files.streams import open_binary
from mocat_mlops.data.readers.genotypes.variant_selection import VariantSelector
from mocat_mlops.data.readers.genotypes.variants import (
    HAPLOID_CHROMOSOMES,
    MISSING_CODE,
    NON_REF_ALLELES,
    UNOBSERVED_ALLELE,
    Variant,
    normalise_chromosome,
)
from mocat_mlops.errors import MocatError, format_count, import_optional_module

log = logging.getLogger(__name__)

SUFFIXES = (".vcf", ".vcf.gz", ".vcf.bgz", ".bcf")
DOSAGE_HEADER_PREFIX = "##FORMAT=<ID=DS,"
RECORD_START = re.compile(rb"[^\s,<>#\"]+\t\d+(\t[^\t]+){6}\t(GT|(?:(?!GT:)\w+:)*DS)[:\t]")
# The empty block that ends a BGZF file (SAM specification, 4.1.2). Every block starts as it does.
BGZF_EOF_BLOCK = bytes.fromhex("1f8b08040000000000ff0600424302001b0003000000000000000000")


def read_vcf(path: Path, selector: VariantSelector, dosages: bool = False) -> View:
    """Read the variants that `selector` accepts, as hard calls (GT) or as `dosages` (DS).

    A record that lacks the requested field is read from the other one.
    """
    cyvcf2 = import_optional_module("cyvcf2", "genotypes", "Reading VCF files")
    cyvcf2.cyvcf2.set_htslib_log_level(1)  # Errors only: it warns of every undeclared contig.
    columns: list[NDArray[Any]] = []
    failed_count = 0
    record_number = 0
    _check_bgzf_eof(path)
    counts_by_contig = None if path.suffix.lower() == ".bcf" else _count_records(path)
    try:
        # Resolved, as htslib would fetch a name that looks like a URL.
        file = cyvcf2.VCF(str(path.resolve()))
        # On an undeclared contig cyvcf2 overlooks htslib's errors, and crashes on the record.
        for contig in counts_by_contig or ():
            file.add_to_header(f"##contig=<ID={contig.decode()}>")
        if counts_by_contig and DOSAGE_HEADER_PREFIX not in file.raw_header:
            file.add_to_header(f'{DOSAGE_HEADER_PREFIX}Number=A,Type=Float,Description="">')
        samples = list(file.samples)
        if not samples:
            raise MocatError(f"{path} has no samples' genotypes.")
        record_count = None if counts_by_contig is None else counts_by_contig.total()
        for record_number, record in enumerate(islice(file, record_count), start=1):
            alleles = _select_alleles(record, selector)
            if not alleles:
                continue
            limits.check_shape(path, len(samples), selector.column_count)
            fields = record.FORMAT
            record_columns: list[NDArray[Any]] = []
            if "GT" in fields:
                record_columns = list(
                    _iter_calls(record, alleles, selector.third_allele_is_missing)
                )
            if "DS" in fields and (dosages or not record_columns):
                location = f"{path}: record {record_number:,}"
                record_columns = list(_iter_dosages(record, alleles, record_columns, location))
            if not record_columns:
                raise MocatError(f"{path}: record {record_number} has no genotypes (GT or DS).")
            columns += record_columns
            if record.FILTER is not None:
                failed_count += len(alleles)
    except MocatError:
        raise
    except Exception as error:  # cyvcf2 raises Exception itself.
        raise MocatError(
            f"{path}: record {record_number + 1:,} is not valid VCF ({error})."
        ) from error
    if failed_count:
        log.warning("%s: kept %s that failed FILTER.", path, format_count(failed_count, "variant"))
    origin = "VCF, dosages" if dosages else "VCF"
    return selector.build_view(samples, np.array(columns).T, origin)


def has_dosages(path: Path) -> bool:
    """Return whether the header declares the DS field. The header is text in BCF too."""
    stream, _ = open_binary(path)
    with stream:
        return DOSAGE_HEADER_PREFIX.encode() in stream.read(1 << 22)


def _check_bgzf_eof(path: Path) -> None:
    """Raise if a BGZF file lacks its end-of-file block.

    A file that is truncated at a block boundary is valid gzip, and htslib only warns about it.
    """
    stream, _ = open_binary(path)  # For its error message if the file does not exist.
    with stream, path.open("rb") as file:
        start = file.read(16)
        if start[:4] == BGZF_EOF_BLOCK[:4] and start[12:] == BGZF_EOF_BLOCK[12:16]:
            file.seek(max(file.seek(0, os.SEEK_END) - len(BGZF_EOF_BLOCK), 0))
            if file.read() != BGZF_EOF_BLOCK:
                raise MocatError(
                    f"{path} is cut short: it lacks the marker that ends a bgzipped file. Copy or"
                    " download it again."
                )


def _count_records(path: Path) -> Counter[bytes]:
    """Validate each line, and return the number of records by contig.

    htslib does not report an extra field or a missing line ending.
    """
    stream, _ = open_binary(path)
    header_tab_count = 0
    counts = Counter[bytes]()
    follows_blank_line = False
    with stream:
        lines = iter(lambda: stream.readline(limits.MAX_LINE_BYTES), b"")
        for line_number, line in enumerate(lines, 1):
            limits.check_count(path, len(line), limits.MAX_LINE_BYTES - 1, "bytes in a line")
            if not header_tab_count:
                if line.startswith(b"#CHROM") and b"\0" not in line:
                    header_tab_count = line.count(b"\t")
            elif line.isspace():
                follows_blank_line = True
            else:
                problem: str | None = "it follows a blank line"
                if not follows_blank_line:
                    problem = _find_record_problem(line, header_tab_count)
                if problem:
                    raise MocatError(
                        f"{path}: line {line_number:,} is not a VCF record: {problem}."
                    )
                counts[line[: line.index(b"\t")]] += 1
    if header_tab_count < 9:
        raise MocatError(f"{path} has no #CHROM line that names samples, separated by tabs.")
    return counts


def _find_record_problem(line: bytes, header_tab_count: int) -> str | None:
    """Return the reason that `line` is not a valid record, or None if it is valid."""
    tab_count = line.count(b"\t")
    if tab_count != header_tab_count:
        return f"it has {tab_count + 1:,} fields, and the header has {header_tab_count + 1:,}"
    if header_tab_count >= 9 and not RECORD_START.match(line):
        return "it must have a contig, a position, alleles, and GT first in FORMAT, or DS"
    if b"\0" in line:
        return "it is not text"
    if not line.endswith(b"\n") and not re.search(rb"[/|][\d.]+[^\t]*$", line[-200:]):
        return "it seems to be cut short"
    return None


def _select_alleles(record: Any, selector: VariantSelector) -> list[int]:
    """Return the indices of the alleles that `selector` accepts. 0 means a reference block."""
    ids = record.ID.split(";") if record.ID else ()
    chromosome = normalise_chromosome(record.CHROM)
    position = record.POS
    ref = record.REF.upper()
    alleles = []
    for allele, alt in enumerate(record.ALT or [UNOBSERVED_ALLELE], start=1):
        if alt in NON_REF_ALLELES:
            start = Variant(UNOBSERVED_ALLELE, ref, chromosome, position, ref)
            end = int(record.INFO.get("END", position)) if len(record.ALT) == 1 else position
            if selector.select_reference_block(ids, start, end):
                alleles.append(0)
        else:
            variant = Variant(alt.upper(), ref, chromosome, position, ref).trim_alleles()
            if selector.select_variant(ids, variant):
                alleles.append(allele)
    return alleles


def _iter_dosages(
    record: Any, alleles: list[int], calls: list[NDArray[np.int8]], location: str
) -> Iterator[NDArray[np.float32]]:
    """Yield the expected copies (DS) of each of `alleles`, with shape (samples,).

    A missing dosage is replaced by the hard call in `calls`, which has one array per allele or
    is empty. `location` names the record in error messages.
    """
    dosages = record.format("DS")
    if dosages.dtype.kind not in "fi":
        raise MocatError(f"{location}: the header does not declare DS as numbers (Type=Float).")
    if dosages.dtype.kind == "i":  # htslib codes missing integers as the lowest values.
        dosages = np.where(dosages < MISSING_CODE, np.nan, dosages)
    if ((dosages < 0) | (dosages > 2.01)).any():
        raise MocatError(f"{location} has a dosage (DS) outside 0 to 2.")
    sample_count = len(dosages)
    genotypes = record.genotype.array()[:, :-1] if calls else np.zeros((sample_count, 2))
    # A haploid dosage is at most 1, and is doubled, as a haploid call is.
    is_haploid = genotypes[:, 1] == -2 if genotypes.shape[1] > 1 else np.ones(sample_count, bool)
    if normalise_chromosome(record.CHROM) not in HAPLOID_CHROMOSOMES:
        # On an autosome, a lone "." abbreviates a missing diploid call.
        is_haploid &= genotypes[:, 0] >= 0
    for index, allele in enumerate(alleles):
        if 0 < allele <= dosages.shape[1]:
            column = dosages[:, allele - 1]
        else:
            column = np.full(sample_count, np.nan)
        column = np.where(is_haploid & (column <= 1), 2 * column, column).clip(max=2)
        fallback = calls[index] if calls else MISSING_CODE
        yield np.where(np.isnan(column), fallback, column).astype(np.float32)


def _iter_calls(
    record: Any, alleles: list[int], third_allele_is_missing: bool
) -> Iterator[NDArray[np.int8]]:
    """Yield the called copies (GT) of each of `alleles`, with shape (samples,).

    As in PLINK, a haploid genotype counts twice, and a half-called genotype is missing.
    """
    genotypes = record.genotype.array()[:, :-1]
    alts = record.ALT
    allele1 = genotypes[:, 0]
    allele2 = allele1
    if genotypes.shape[1] > 1:
        allele2 = np.where(genotypes[:, 1] == -2, allele1, genotypes[:, 1])
    # Viewed as unsigned, the negative codes for missing exceed every allele index too.
    is_called = np.maximum(allele1.view(np.uint16), allele2.view(np.uint16)) <= len(alts)
    if genotypes.shape[1] > 2:
        is_called &= genotypes[:, 2] == -2
    for allele, alt in enumerate(alts, start=1):
        if alt in NON_REF_ALLELES:
            is_called &= (allele1 != allele) & (allele2 != allele)
    for allele in alleles:
        if not allele:
            is_observed = is_called & (allele1 == 0) & (allele2 == 0)
            # GATK writes 0/0 where it has no reads.
            if "DP" in record.FORMAT:
                is_observed &= record.format("DP")[:, 0] != 0
            yield np.where(is_observed, np.int8(0), np.int8(MISSING_CODE))
            continue
        copies = (allele1 == allele).view(np.int8) + (allele2 == allele).view(np.int8)
        is_observed = is_called
        if third_allele_is_missing:
            is_observed = is_called & (copies + (allele1 == 0) + (allele2 == 0) == 2)
        yield np.where(is_observed, copies, np.int8(MISSING_CODE))
