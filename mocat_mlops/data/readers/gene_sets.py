"""Gene sets from a GMT file, and the features that belong to them."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from mocat_mlops.data.core.name_matching import NameIndex, strip_accession_version
from mocat_mlops.data.files.streams import iterate_text_lines
from mocat_mlops.data.manifest.models import GeneSets
from mocat_mlops.data.tables.grid import Layout
from mocat_mlops.data.tables.mapping_table import read_pairs
from mocat_mlops.errors import MocatError, format_list, format_suggestion


def read_gmt(path: Path, encoding: str | None = None) -> dict[str, set[str]]:
    """Return the genes by set name. A line is a name, a description and genes, tab-separated."""
    genes_by_set = defaultdict[str, set[str]](set)
    for line in iterate_text_lines(path, encoding):
        name, *fields = (cell.strip() for cell in line.split("\t"))
        if not fields:
            raise MocatError(
                f"{path}: the line that starts {name[:30]!r} has no tabs. A GMT line is a set's"
                " name, a description and its genes, separated by tabs."
            )
        genes_by_set[name].update(filter(None, fields[1:]))
    return dict(genes_by_set)


def iter_feature_genes(
    features: Sequence[str], map_path: Path | None, encoding: str | None = None
) -> Iterator[tuple[str, set[str]]]:
    """Yield each feature with its candidate gene names, in upper case.

    The genes come from the table at `map_path`, or from the feature's name if that is None.
    """
    layout = Layout(encoding=encoding)
    feature_names = NameIndex(features)
    pairs = read_pairs(map_path, layout) if map_path else zip(features, features, strict=True)
    unmatched_features = set(features)
    for name, gene_text in pairs:
        if name in feature_names.exact_names:
            feature = name
        else:
            feature = next(iter(feature_names.find_versions(name)), name)
        unmatched_features.discard(feature)
        # A name such as TP53|7157 or TP53_7157 contains its gene. A map's cell may list several.
        genes = {gene_text.upper(), *re.split(r"\s*[;,|/]+\s*|_(?=\d+$)", gene_text.upper())}
        yield (
            feature,
            genes | {strip_accession_version(gene).upper() for gene in (gene_text, *genes)},
        )
    if unmatched_features == set(features):
        raise MocatError(
            f"{map_path}: its first column has none of the features"
            f" ({format_list(features, 3)}). Put the features first, and their genes second."
        )


def find_gene_set_features(features: Sequence[str], spec: GeneSets) -> list[int]:
    """Return the indices of the `features` that have a gene in a set that `spec.sets` matches."""
    genes_by_set = read_gmt(spec.file, spec.encoding)
    selected_genes = set[str]()
    for pattern in spec.sets or ("*",):
        set_names = [name for name in genes_by_set if name == pattern or fnmatchcase(name, pattern)]
        if not set_names:
            hint = format_suggestion(pattern, genes_by_set)
            raise MocatError(f"{spec.file} has no set '{pattern}'. {hint}")
        for name in set_names:
            selected_genes.update(
                strip_accession_version(gene).upper() for gene in genes_by_set[name]
            )
    pairs = iter_feature_genes(features, spec.map, spec.encoding)
    selected_features = {feature for feature, genes in pairs if genes & selected_genes}
    indices = [index for index, feature in enumerate(features) if feature in selected_features]
    if not indices:
        hint = f"Check {spec.map}." if spec.map else "Give a `map` from features to genes."
        raise MocatError(
            f"No feature ({format_list(features, 3)}) belongs to a gene of {spec.file}"
            f" ({format_list(sorted(selected_genes), 3)}). {hint}"
        )
    return indices
