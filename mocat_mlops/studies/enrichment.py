"""Test gene sets for over-representation of the markers' genes, by the hypergeometric test."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from scipy import stats

from mocat_mlops.data.readers.gene_sets import iter_feature_genes, read_gmt
from mocat_mlops.errors import MocatError, format_list

# A smaller set cannot reach significance, and would only increase the number of tests.
MIN_GENE_SET_SIZE = 3


class Enrichment(NamedTuple):
    rows: list[dict[str, Any]]  # the gene sets that contain a marker, by ascending p-value
    marker_gene_count: int
    tested_gene_count: int


class EnrichmentAnalyser:
    """The gene sets of a GMT file, and the genes of each feature of a cohort."""

    def __init__(self, gmt_file: Path, gene_map: Path | None, features: Sequence[str]) -> None:
        """Map `features` to genes. They are names without their view, in the cohort's order."""
        self.gene_sets = {
            name: set(map(str.upper, genes)) for name, genes in read_gmt(gmt_file).items()
        }
        annotated_genes = set[str]().union(*self.gene_sets.values())
        genes_by_name = defaultdict[str, set[str]](set)
        for map_file in dict.fromkeys([None, gene_map]):
            for feature, genes in iter_feature_genes(features, map_file):
                if matched_genes := genes & annotated_genes:
                    genes_by_name[feature] |= matched_genes
        self.genes_by_feature = {
            index: genes_by_name[name]
            for index, name in enumerate(features)
            if name in genes_by_name
        }
        if not self.genes_by_feature:
            advice = f"Check {gene_map}." if gene_map else "Give a --gene-map."
            raise MocatError(
                f"No feature ({format_list(features, 3)}) is a gene of {gmt_file}"
                f" ({format_list(sorted(annotated_genes), 3)}). {advice}"
            )

    def collect_genes(self, features: Sequence[int]) -> set[str]:
        return set[str]().union(*(self.genes_by_feature.get(feature, ()) for feature in features))

    def compute_enrichment(
        self, markers: Sequence[int], tested_features: Sequence[int]
    ) -> Enrichment:
        """Test the genes of `markers` against the background of the genes of `tested_features`."""
        marker_genes = self.collect_genes(markers)
        background = self.collect_genes(tested_features)
        rows: list[dict[str, Any]] = []
        for name, gene_set in self.gene_sets.items():
            tested_genes = gene_set & background
            if len(tested_genes) < MIN_GENE_SET_SIZE:
                continue
            overlap = tested_genes & marker_genes
            rows.append(
                {
                    "gene_set": name,
                    "genes_tested": len(tested_genes),
                    "markers": len(overlap),
                    "expected": len(tested_genes) * len(marker_genes) / len(background),
                    "marker_genes": " ".join(sorted(overlap)),
                }
            )
        overlap_sizes = [row["markers"] for row in rows]
        set_sizes = [row["genes_tested"] for row in rows]
        p_values = stats.hypergeom.sf(
            overlap_sizes, len(background), set_sizes, len(marker_genes), loc=1
        ).clip(0, 1)
        q_values = stats.false_discovery_control(p_values)
        for row, p_value, q_value in zip(rows, p_values, q_values, strict=True):
            row |= {"p": float(p_value), "q": float(q_value)}
        overlapping_rows = sorted((row for row in rows if row["markers"]), key=lambda row: row["p"])
        return Enrichment(overlapping_rows, len(marker_genes), len(background))
