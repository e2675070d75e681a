"""The `Variant` type, its stored notation, and recoding to minor-allele counts."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.data.core.schema import Schema

UNOBSERVED_ALLELE = "."  # the placeholder for an allele that no sample in the file has
NON_REF_ALLELES = ("<NON_REF>", "<*>", "<X>")  # gVCF symbols for any unlisted allele
PLINK_CHROMOSOMES = {
    **dict.fromkeys(["23", "25", "XY", "PAR1", "PAR2"], "X"),
    **dict.fromkeys(["26", "M"], "MT"),
    "24": "Y",
}
HAPLOID_CHROMOSOMES = ("X", "Y", "MT")  # in some or all samples
MISSING_CODE = -127  # bed-reader's code for a missing genotype


class Variant(NamedTuple):
    """A biallelic variant. Its feature is the number of copies of the counted allele."""

    counted_allele: str
    other_allele: str
    chromosome: str = ""
    position: int = 0  # 0 if it is not known
    reference_allele: str = ""  # one of the two alleles, if it is known

    @classmethod
    def parse(cls, text: str) -> Variant:
        """Parse "counted/other locus reference". Bundles of format 1 store only the alleles."""
        alleles, locus, reference = f"{text}  ".split(" ")[:3]
        counted, _, other = alleles.partition("/")
        chromosome, _, position = locus.rpartition(":")
        return cls(counted, other, normalise_chromosome(chromosome), int(position or 0), reference)

    def __str__(self) -> str:
        counted, other, chromosome, position, reference = self
        return f"{counted}/{other} {chromosome}:{position} {reference}".rstrip()

    @property
    def is_indel(self) -> bool:
        """Whether the alleles differ in length. Then order matters: A>AT is not AT>A."""
        return (
            len(self.counted_allele) != len(self.other_allele) and UNOBSERVED_ALLELE not in self[:2]
        )

    @property
    def positional_id(self) -> str:
        """The id "chromosome:position:allele:allele", for a variant that has none in its file."""
        alleles = sorted(self[:2])
        if self.is_indel and alleles[1] == self.reference_allele:
            alleles.reverse()
        return f"{self.chromosome}:{self.position}:{alleles[0]}:{alleles[1]}"

    def trim_alleles(self) -> Variant:
        """Return the variant without the padding of a multi-allelic record: CTT>CT gives CT>C."""
        counted, other, chromosome, position, reference = self
        if len(counted) == 1 or len(other) == 1:
            return self
        while min(len(counted), len(other)) > 1 and counted[-1] == other[-1]:
            counted = counted[:-1]
            other = other[:-1]
        while min(len(counted), len(other)) > 1 and counted[0] == other[0]:
            counted = counted[1:]
            other = other[1:]
            if position:
                position += 1
        if reference:
            reference = other if reference == self.other_allele else counted
        return Variant(counted, other, chromosome, position, reference)


@cache
def normalise_chromosome(name: str) -> str:
    """Return `name` in upper case without "chr", with PLINK's codes replaced by X, Y or MT."""
    unprefixed_name = name.upper().removeprefix("CHR")
    return PLINK_CHROMOSOMES.get(unprefixed_name, unprefixed_name)


def recode_to_minor_alleles(
    schema: Schema, rows: NDArray[np.float32]
) -> tuple[Schema, NDArray[np.bool_]]:
    """Return the schema that counts the minor alleles of `rows`, and a mask of flipped features.

    `rows` has shape (samples, features) and is not changed. The mask has shape (features,).
    """
    is_flipped = np.zeros(rows.shape[1], bool)
    codings = dict(schema.codings)
    for view, column_slice in schema.slices.items():
        alleles = schema.get_coding(view).alleles
        if not alleles:
            continue
        # Positive where the counted allele has a frequency above 0.5.
        centred_rows = (np.nan_to_num(row - 1) for row in rows[:, column_slice])
        excess_counts = sum(centred_rows, np.zeros(len(alleles)))
        minor_alleles = list(alleles)
        for index in np.flatnonzero(excess_counts >= 0).tolist():
            pair, separator, locus_and_reference = alleles[index].partition(" ")
            swapped_pair = "/".join(pair.split("/")[::-1])
            # Ties are broken alphabetically, so the order of alleles in the file has no effect.
            if excess_counts[index] or pair > swapped_pair:
                is_flipped[column_slice.start + index] = True
                minor_alleles[index] = swapped_pair + separator + locus_and_reference
        codings[view] = replace(codings[view], alleles=minor_alleles)
    return Schema(schema.views, codings), is_flipped
