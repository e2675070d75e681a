"""Reading PLINK 1 files: a .bed with its .bim and .fam."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mocat_mlops import limits
from mocat_mlops.data.core.cohort import View
from mocat_mlops.data.files.streams import iterate_text_lines
from mocat_mlops.data.readers.genotypes.variant_selection import VariantSelector
from mocat_mlops.data.readers.genotypes.variants import (
    UNOBSERVED_ALLELE,
    Variant,
    normalise_chromosome,
)
from mocat_mlops.errors import MocatError, import_optional_module

SUFFIXES = (".bed", ".bim", ".fam")


def _iter_fields(path: Path) -> Iterator[list[str]]:
    """Yield the fields of each line of a .bim or .fam file."""
    for line_number, line in enumerate(iterate_text_lines(path), start=1):
        limits.check_count(path, line_number, limits.MAX_FEATURES, "lines")
        fields = line.split()
        if len(fields) < 6:
            raise MocatError(
                f"{path}: line {line_number} has {len(fields)} fields, and PLINK's have 6."
            )
        yield fields


def build_sample_ids(id_pairs: list[list[str]], origin: str) -> tuple[list[str], str]:
    """Return the sample ids for [family id, individual id] pairs, and the view's `origin`.

    If the individual ids are not unique, both ids are joined, and `origin` gets a note of that.
    """
    samples = [individual_id for _, individual_id in id_pairs]
    if len(set(samples)) < len(samples):
        return ["_".join(pair) for pair in id_pairs], f"{origin}, ids as FAMILY_PERSON"
    return samples, origin


def build_plink_variant(
    chromosome: str,
    variant_id: str,
    position: int,
    allele1: str,
    allele2: str,
    has_reference: bool = False,
) -> Variant:
    """Return the variant that counts `allele1`. With `has_reference`, `allele2` is REF."""
    allele1 = UNOBSERVED_ALLELE if allele1 == "0" else allele1.upper()
    allele2 = UNOBSERVED_ALLELE if allele2 == "0" else allele2.upper()
    reference = allele2 if has_reference else ""
    if not reference and len(allele1) != len(allele2):
        # Only an id such as 1:100:AT:A then identifies the reference allele of an indel.
        id_alleles = re.split("[:_]", variant_id)[2:]
        if set(id_alleles) == {allele1, allele2}:
            reference = id_alleles[0]
    variant = Variant(
        allele1, allele2, normalise_chromosome(chromosome), max(position, 0), reference
    )
    return variant.trim_alleles()


def read_plink(path: Path, selector: VariantSelector) -> View:
    """Read the variants that `selector` accepts. `path` is any of the three files."""
    bed_reader = import_optional_module("bed_reader", "plink", "Reading PLINK files")
    bed, bim, fam = (path.with_suffix(suffix) for suffix in SUFFIXES)
    samples, origin = build_sample_ids([fields[:2] for fields in _iter_fields(fam)], "PLINK")
    indices = []
    variant_count = 0
    for variant_count, fields in enumerate(_iter_fields(bim), start=1):
        chromosome, variant_id, _, position, allele1, allele2 = fields[:6]
        if not position.removeprefix("-").isdecimal():
            raise MocatError(f"{bim}: the position on line {variant_count} is not a whole number.")
        variant = build_plink_variant(chromosome, variant_id, int(position), allele1, allele2)
        if selector.select_variant(() if variant_id == "." else (variant_id,), variant):
            indices.append(variant_count - 1)
            limits.check_count(path, len(samples) * len(indices), limits.MAX_VALUES, "values")
    try:
        with bed_reader.open_bed(bed, iid_count=len(samples), sid_count=variant_count) as file:
            counts = file.read(np.s_[:, np.array(indices, int)], "int8", order="C")
    except (OSError, ValueError, IndexError) as error:
        raise MocatError(
            f"Cannot read {bed} as the {len(samples):,} samples of its .fam by the"
            f" {variant_count:,} variants of its .bim: {error}"
        ) from error
    return selector.build_view(samples, counts, origin)
