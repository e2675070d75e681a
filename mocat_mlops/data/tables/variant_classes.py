"""The classes of variants in a MAF, and their equivalents in other annotators' vocabularies."""

import re
from collections.abc import Iterable

from mocat_mlops.data.files.glob_patterns import convert_to_regex

# By MAF class: Sequence Ontology terms (VEP, SnpEff) as vcf2maf maps them, and ANNOVAR's terms.
_TERMS_BY_CLASS = {
    "Missense_Mutation": "missense_variant conservative_missense_variant rare_amino_acid_variant"
    " coding_sequence_variant nonsynonymous_SNV missense",
    "Nonsense_Mutation": "stop_gained stopgain nonsense",
    "Nonstop_Mutation": "stop_lost stoploss",
    "Frame_Shift_Del": "frameshift_variant frameshift_deletion frameshift_substitution frameshift",
    "Frame_Shift_Ins": "frameshift_variant frameshift_insertion frameshift_substitution frameshift",
    "In_Frame_Del": "inframe_deletion disruptive_inframe_deletion conservative_inframe_deletion"
    " nonframeshift_deletion nonframeshift_substitution protein_altering_variant",
    "In_Frame_Ins": "inframe_insertion disruptive_inframe_insertion conservative_inframe_insertion"
    " nonframeshift_insertion nonframeshift_substitution protein_altering_variant",
    "Splice_Site": "splice_acceptor_variant splice_donor_variant transcript_ablation"
    " exon_loss_variant splicing",
    "Translation_Start_Site": "start_lost initiator_codon_variant startloss",
    "Splice_Region": "splice_region_variant splice_donor_5th_base_variant"
    " splice_donor_region_variant splice_polypyrimidine_tract_variant",
    "Silent": "synonymous_variant stop_retained_variant start_retained_variant"
    " incomplete_terminal_codon_variant NMD_transcript_variant synonymous_SNV synonymous",
    "Intron": "intron_variant intragenic_variant transcript_amplification intronic",
    "RNA": "non_coding_transcript_exon_variant non_coding_transcript_variant mature_miRNA_variant"
    " non_coding_exon_variant nc_transcript_variant exon_variant ncRNA_exonic ncRNA_intronic",
    "5'UTR": "5_prime_UTR_variant 5_prime_UTR_premature_start_codon_gain_variant UTR5",
    "3'UTR": "3_prime_UTR_variant UTR3",
    "5'Flank": "upstream_gene_variant upstream",
    "3'Flank": "downstream_gene_variant downstream",
    "IGR": "intergenic_variant intergenic_region regulatory_region_variant TF_binding_site_variant"
    " intergenic",
}
# Classes that Oncotator, Funcotator and cBioPortal write, and that have no equivalent above.
_OTHER_CLASSES = (
    *("Targeted_Region", "De_novo_Start_InFrame", "De_novo_Start_OutOfFrame", "lincRNA", "Fusion"),
    *("De_novo_Start_In_Frame", "De_novo_Start_Out_Frame", "Start_Codon_SNP", "Start_Codon_Del"),
    *("Start_Codon_Ins", "Stop_Codon_Del", "Stop_Codon_Ins", "Exon", "Indel", "Unknown"),
)
MAF_CLASSES = (*_TERMS_BY_CLASS, *_OTHER_CLASSES)


def _normalize_term(term: str) -> str:
    return term.strip().casefold().replace(" ", "_")


def _index_classes_by_term() -> dict[str, set[str]]:
    classes_by_term = {_normalize_term(name): {name} for name in MAF_CLASSES}
    for name, terms in _TERMS_BY_CLASS.items():
        for term in terms.split():
            classes_by_term.setdefault(_normalize_term(term), set()).add(name)
    return classes_by_term


_CLASSES_BY_TERM = _index_classes_by_term()


def get_maf_classes(cell: str) -> set[str]:
    """Return the MAF classes of a term, or of terms joined by & , ; or +. Empty if unknown."""
    terms = map(_normalize_term, re.split("[&,;+]", cell))
    return {name for term in terms for name in _CLASSES_BY_TERM.get(term, ())}


class VariantClassFilter:
    """A `keep_rows` rule that also keeps the same classes in another vocabulary."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._regex = re.compile(
            "|".join(map(convert_to_regex, patterns)), re.IGNORECASE | re.DOTALL
        )
        self._maf_classes = set(filter(self._regex.fullmatch, MAF_CLASSES))
        terms = filter(self._is_listed, _CLASSES_BY_TERM)
        self._equivalent_classes = {name for term in terms for name in _CLASSES_BY_TERM[term]}

    @property
    def lists_variant_classes(self) -> bool:
        """False for a rule on any other kind of column, such as FILTER."""
        return bool(self._equivalent_classes - set(_OTHER_CLASSES))

    def is_kept(self, cell: str) -> bool:
        if self._regex.fullmatch(cell):
            return True
        if self._maf_classes or cell in MAF_CLASSES:
            return not self._equivalent_classes.isdisjoint(get_maf_classes(cell))
        # Both use the finer vocabulary, where the rule can separate two terms of one MAF class.
        return any(map(self._is_listed, re.split("[&,;+]", cell)))

    def _is_listed(self, term: str) -> bool:
        return bool(self._regex.fullmatch(term) or self._regex.fullmatch(term.replace("_", " ")))
