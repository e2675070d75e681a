"""Matching a model's variants to the records of a new file, by id, locus and alleles."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

from mocat_mlops.data.readers.genotypes.variant_selection import VariantSelector
from mocat_mlops.data.readers.genotypes.variants import NON_REF_ALLELES, UNOBSERVED_ALLELE, Variant

COMPLEMENT = {"A": "T", "C": "G", "G": "C", "T": "A", UNOBSERVED_ALLELE: UNOBSERVED_ALLELE}
# The rank of a match, best first. The last two are records that have only the reference allele.
BY_ID, BY_LOCUS, BY_REFERENCE_SITE, BY_REFERENCE_BLOCK = range(4)


class ModelVariantSelector(VariantSelector):
    """Selects the records that match a model's variants, for scoring.

    `model` has each feature's alleles, in the notation of `Variant.parse`.
    """

    def __init__(self, source: Path, model: Mapping[str, str]) -> None:
        super().__init__(source)
        self.alleles_by_feature = dict(model)
        self._is_format_1 = " " not in next(iter(model.values()))
        self.third_allele_is_missing = self._is_format_1
        self._variants = {name: _parse_stored_variant(name, text) for name, text in model.items()}
        self._names_by_locus = defaultdict[tuple[str, int], tuple[str, ...]](tuple)
        for name, variant in self._variants.items():
            if variant.position:
                self._names_by_locus[variant.chromosome, variant.position] += (name,)
        self._rank_by_name: dict[str, int] = {}
        self._opposite_strand_names: set[str] = set()
        self._ambiguous_indel_names: set[str] = set()  # matched by their alleles' letters alone
        self._allele_mismatch_names: set[str] = set()
        # Votes on whether the file has the model's genome build.
        self._same_locus_votes = Counter[bool]()
        self._same_reference_votes = Counter[bool]()

    def select_variant(self, ids: Sequence[str], variant: Variant) -> bool:
        return self.select_reference_block(ids, variant, variant.position)

    def select_reference_block(self, ids: Sequence[str], start: Variant, end: int) -> bool:
        id_matches = [name for name in ids if name in self._variants]
        locus_matches = self._names_by_locus.get((start.chromosome, start.position), ())
        is_selected = False
        if id_matches or locus_matches:
            is_selected = self._match_record(ids, id_matches, locus_matches, start)
        if end > start.position:
            is_selected |= self._match_reference_block(start, end)
        if is_selected:
            self.column_count += 1
        return is_selected

    @cached_property
    def _sorted_loci(self) -> list[tuple[str, int]]:
        return sorted(self._names_by_locus)

    def _match_reference_block(self, start: Variant, end: int) -> bool:
        """Match the model's variants after `start` and up to `end`. Return whether any matched."""
        loci = self._sorted_loci
        first_index = bisect_right(loci, (start.chromosome, start.position))
        stop_index = bisect_right(loci, (start.chromosome, end))
        is_selected = False
        for locus in loci[first_index:stop_index]:
            for name in self._names_by_locus[locus]:
                variant = self._variants[name]
                if variant.reference_allele:
                    is_flipped = variant.counted_allele == variant.reference_allele
                    is_selected |= self._assign_column(name, BY_REFERENCE_BLOCK, is_flipped)
        return is_selected

    def _match_record(
        self,
        ids: Sequence[str],
        id_matches: Sequence[str],
        locus_matches: Sequence[str],
        record: Variant,
    ) -> bool:
        """Assign `record` to the candidates whose alleles it has. Return whether any uses it.

        The candidates are the model's features in `id_matches` and `locus_matches`.
        """
        alignments = {}  # (is_flipped, is_opposite_strand) by feature
        for name in {*id_matches, *locus_matches}:
            expected = self._variants[name]
            if name in id_matches and expected.position and record.position:
                self._same_locus_votes[name in locus_matches] += 1
            if expected.reference_allele and record.reference_allele:
                has_same_base = expected.reference_allele[0] == record.reference_allele[0]
                self._same_reference_votes[name in locus_matches and has_same_base] += 1
            is_flipped = _detect_allele_flip(expected, record)
            is_opposite_strand = is_flipped is None and not expected.is_indel
            if is_opposite_strand:
                is_flipped = _detect_allele_flip(expected, _get_complement(record))
            if is_flipped is None:
                self._allele_mismatch_names.add(name)
            else:
                alignments[name] = is_flipped, is_opposite_strand
        is_reference_only = record.counted_allele == UNOBSERVED_ALLELE and bool(
            record.reference_allele
        )
        aligned_ids = [name for name in id_matches if name in alignments and not is_reference_only]
        if aligned_ids:
            rank = BY_ID
        elif is_reference_only:
            rank = BY_REFERENCE_SITE
        else:
            rank = BY_LOCUS
        is_selected = False
        for name in aligned_ids or sorted(alignments):
            expected = self._variants[name]
            is_ambiguous = expected.is_indel and not (
                expected.reference_allele and record.reference_allele
            )
            # A model of format 1 was trained on the first such record, so it skips these checks.
            if is_ambiguous and not self._is_format_1:
                if ids and not aligned_ids and name != expected.positional_id:
                    continue  # Only the ids could identify this indel, and they differ.
                candidates = (
                    other
                    for other in alignments
                    if not aligned_ids or other == self._variants[other].positional_id
                )
                if self._rank_by_name.get(name) == rank or any(
                    other != name for other in candidates
                ):
                    self.unresolved_indels.add(name)
            is_flipped, is_opposite_strand = alignments[name]
            if self._assign_column(name, rank, is_flipped):
                is_selected = True
                if is_opposite_strand:
                    self._opposite_strand_names.add(name)
                if is_ambiguous and (rank != BY_ID or self._is_format_1):
                    self._ambiguous_indel_names.add(name)
        return is_selected

    def _assign_column(self, name: str, rank: int, is_flipped: bool) -> bool:
        """Give feature `name` the next column, and return True, if `rank` is its best so far."""
        previous_rank = self._rank_by_name.get(name)
        if previous_rank is not None:
            if previous_rank == rank < BY_REFERENCE_SITE:
                self.duplicated_features.add(name)
            if previous_rank <= rank:
                return False
            for names in (
                self.flipped_features,
                self._opposite_strand_names,
                self._ambiguous_indel_names,
            ):
                names.discard(name)
        self._rank_by_name[name] = rank
        self.column_by_feature[name] = self.column_count
        if is_flipped:
            self.flipped_features.add(name)
        return True

    def drop_unreliable_variants(self) -> None:
        super().drop_unreliable_variants()
        loci_differ = self._same_locus_votes[False] > self._same_locus_votes[True]
        references_differ = self._same_reference_votes[False] > self._same_reference_votes[True]
        if loci_differ or references_differ:
            first_unreliable_rank = BY_LOCUS if loci_differ else BY_REFERENCE_BLOCK
            self.drop_variants(
                [
                    name
                    for name in self.column_by_feature
                    if self._rank_by_name[name] >= first_unreliable_rank
                ],
                "matched only by position, as the file seems to be of another genome build",
            )
        if opposite_strand_names := self._opposite_strand_names & self.column_by_feature.keys():
            self.warn_about_variants(opposite_strand_names, "read {} from the other strand")
            self.drop_variants(
                [name for name in self.column_by_feature if _is_palindromic(self._variants[name])],
                "as the strand of A/T and C/G cannot be told. Align the file to the training"
                " data's strand to use them",
            )
        self.warn_about_variants(
            self._ambiguous_indel_names & self.column_by_feature.keys(),
            "matched {} by letters alone, as only a VCF file and a model trained on one by this"
            " release distinguish an insertion from a deletion",
        )
        self.drop_variants(
            self._allele_mismatch_names - self._rank_by_name.keys(),
            "for having other alleles than the model's",
        )


def _parse_stored_variant(name: str, text: str) -> Variant:
    """Return the variant of feature `name`, whose entry in `Coding.alleles` is `text`."""
    variant = Variant.parse(text)
    if variant.chromosome:
        return variant
    # Format 1 stores the alleles as the training file wrote them, and a locus only in `name`.
    counted, other = (
        UNOBSERVED_ALLELE if allele in ("0", *NON_REF_ALLELES) else allele for allele in variant[:2]
    )
    name_parts = name.split(":")
    if len(name_parts) > 3 and name_parts[1].isdecimal():
        return Variant(counted, other, name_parts[0], int(name_parts[1])).trim_alleles()
    return Variant(counted, other).trim_alleles()


def _detect_allele_flip(expected: Variant, record: Variant) -> bool | None:
    """Return whether `record` counts the other allele of `expected`, or None if they differ."""
    counted = record.counted_allele
    other = record.other_allele
    if counted == UNOBSERVED_ALLELE and record.reference_allele:
        if expected.is_indel:
            if expected.reference_allele[:1] != other[0]:
                return None
            return expected.counted_allele == expected.reference_allele
        if other not in expected[:2]:
            other = other[0]
    elif (
        expected.reference_allele != record.reference_allele
        and expected.reference_allele
        and record.reference_allele
        and expected.is_indel
    ):
        return None
    if counted in (expected.counted_allele, UNOBSERVED_ALLELE) and other in (
        expected.other_allele,
        UNOBSERVED_ALLELE,
    ):
        return False
    if counted in (expected.other_allele, UNOBSERVED_ALLELE) and other in (
        expected.counted_allele,
        UNOBSERVED_ALLELE,
    ):
        return True
    return None


def _is_palindromic(variant: Variant) -> bool:
    """Return whether both strands give the same pair of alleles, as for A/T and C/G."""
    return COMPLEMENT.get(variant.counted_allele) == variant.other_allele


def _get_complement(variant: Variant) -> Variant:
    """Return the alleles of a single-base `variant` on the opposite strand, or else `variant`."""
    if variant.counted_allele not in COMPLEMENT or variant.other_allele not in COMPLEMENT:
        return variant
    return Variant(COMPLEMENT[variant.counted_allele], COMPLEMENT[variant.other_allele])
