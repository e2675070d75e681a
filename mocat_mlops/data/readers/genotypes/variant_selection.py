"""Selecting the variants of a genotype file that become features, and naming them."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mocat_mlops.data.core.cohort import View
from mocat_mlops.data.core.name_matching import find_duplicate_names
from mocat_mlops.data.core.sample_matrix import SampleMatrix
from mocat_mlops.data.core.schema import Coding
from mocat_mlops.data.readers.genotypes.variants import MISSING_CODE, Variant
from mocat_mlops.errors import MocatError, format_count, format_list

log = logging.getLogger(__name__)


class VariantSelector(ABC):
    """Decides which variants of a file are read, and builds the view from their allele counts.

    A reader passes each variant to `select_variant`, and appends a column of counts if that
    returns True.
    """

    # Whether a genotype with a third allele is missing. If False, it counts its copies of each
    # ALT allele, as it would after the multi-allelic record is split.
    third_allele_is_missing = False

    def __init__(self, source: Path) -> None:
        self.source = source
        self.column_count = 0
        self.column_by_feature: dict[str, int] = {}
        self.alleles_by_feature: dict[str, str] = {}  # in the notation of `Variant.parse`
        self.flipped_features: set[str] = set()  # their column counts the other allele
        self.duplicated_features: set[str] = set()
        self.unresolved_indels: set[str] = set()

    @abstractmethod
    def select_variant(self, ids: Sequence[str], variant: Variant) -> bool:
        """Return whether to read `variant`, which has `ids` in the file."""

    def select_reference_block(self, ids: Sequence[str], start: Variant, end: int) -> bool:
        """Return whether to read a gVCF reference block, which runs from `start` to `end`.

        The block's column is 0 for a sample that is homozygous for the reference.
        """
        return False

    def drop_unreliable_variants(self) -> None:
        """Drop the variants whose problems are only detectable after reading the whole file."""
        self.drop_variants(
            self.unresolved_indels,
            "as nothing distinguishes the insertion from the deletion. Give each a unique id,"
            " or use VCF files",
        )

    def warn_about_variants(self, names: Collection[str], template: str) -> None:
        """Log `template`, with a summary of `names` in its {}, unless `names` is empty."""
        if names:
            summary = f"{format_count(len(names), 'variant')} ({format_list(sorted(names), 3)})"
            log.warning("%s: %s.", self.source, template.format(summary))

    def drop_variants(self, names: Collection[str], reason: str) -> None:
        self.warn_about_variants(names, f"left out {{}}, {reason}")
        for name in names:
            self.column_by_feature.pop(name, None)

    def build_view(
        self,
        samples: list[str],
        counts: NDArray[Any],
        origin: str,
        missing_code: int = MISSING_CODE,
    ) -> View:
        """Return the view of `counts`, which has shape (len(samples), column_count).

        Flipped features become 2 minus their count, and `missing_code` becomes NaN.
        """
        self.drop_unreliable_variants()
        self.warn_about_variants(
            self.duplicated_features & self.column_by_feature.keys(),
            "read only the first record of {}",
        )
        if not self.column_by_feature:
            examples = format_list(self.alleles_by_feature, 3)
            qualifier = f" of this model's, such as {examples}" if self.alleles_by_feature else ""
            raise MocatError(f"{self.source} has no variants{qualifier}.")
        if duplicates := find_duplicate_names(samples):
            raise MocatError(f"{self.source}: duplicate sample id '{duplicates[0]}'.")
        names = list(self.column_by_feature)
        counts = counts.take(list(self.column_by_feature.values()), axis=1)
        if self.flipped_features:
            is_flipped = np.array([name in self.flipped_features for name in names])
            np.subtract(2, counts, out=counts, where=is_flipped & (counts != missing_code))
        values = counts.astype(np.float32, order="C")
        values[counts == missing_code] = np.nan
        coding = Coding(alleles=[self.alleles_by_feature[name] for name in names])
        return View(names, SampleMatrix(samples, values), coding, f"{self.source.name}, {origin}")


class AllVariantSelector(VariantSelector):
    """Selects every variant, for training. Of duplicate records, only the first is read."""

    def select_variant(self, ids: Sequence[str], variant: Variant) -> bool:
        name = ids[0] if ids else variant.positional_id
        # The alleles of one site often share its id.
        if (
            name in self.alleles_by_feature
            and Variant.parse(self.alleles_by_feature[name]).positional_id != variant.positional_id
        ):
            name = variant.positional_id
        if name in self.alleles_by_feature:
            if variant.is_indel and not variant.reference_allele:
                self.unresolved_indels.add(name)
            else:
                self.duplicated_features.add(name)
            return False
        self.alleles_by_feature[name] = str(variant)
        self.column_by_feature[name] = self.column_count
        self.column_count += 1
        return True
