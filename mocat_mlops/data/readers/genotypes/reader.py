"""Reading genotypes from a PLINK 1, PLINK 2, VCF or BCF file."""

from collections.abc import Mapping
from pathlib import Path

from mocat_mlops.data.core.cohort import View
from mocat_mlops.data.readers.genotypes import pgen, plink, vcf
from mocat_mlops.data.readers.genotypes.variant_matching import ModelVariantSelector
from mocat_mlops.data.readers.genotypes.variant_selection import AllVariantSelector


def is_genotype_file(path: Path) -> bool:
    return path.name.lower().endswith((*pgen.SUFFIXES, *plink.SUFFIXES, *vcf.SUFFIXES))


def read_genotypes(
    path: Path, model: Mapping[str, str] | None = None, dosages: bool | None = None
) -> View:
    """Return a view of allele counts or dosages, with one feature per variant.

    `model` maps each variant to read to its entry of `Coding.alleles`; with None, all are read.
    If `dosages` is None, dosages are read from PLINK 2 files, and hard calls from VCF files.
    """
    selector = ModelVariantSelector(path, model) if model else AllVariantSelector(path)
    if path.name.lower().endswith(pgen.SUFFIXES):
        return pgen.read_pgen(path, selector, dosages is not False)
    if path.suffix.lower() in plink.SUFFIXES:
        return plink.read_plink(path, selector)
    return vcf.read_vcf(path, selector, bool(dosages))
