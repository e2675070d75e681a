"""Detection of feature identifiers of another type than the model's."""

import re
from collections import Counter
from itertools import compress

import numpy as np

from mocat_mlops.data.core.cohort import View
from mocat_mlops.data.core.schema import Schema
from mocat_mlops.errors import InputMismatchError, format_count, format_list

GENE_SYMBOL_TYPE = "gene symbols"
IDENTIFIER_TYPES = {
    "Ensembl gene ids": re.compile(r"ENS[A-Z]*G\d{6,}.*", re.IGNORECASE),
    "Ensembl transcript or protein ids": re.compile(r"ENS[A-Z]*[TP]\d{6,}.*", re.IGNORECASE),
    "RefSeq accessions": re.compile(r"[NX][MRP]_\d+.*", re.IGNORECASE),
    "HGNC ids": re.compile(r"HGNC:\d+", re.IGNORECASE),
    "UniProt accessions": re.compile(r"[OPQ]\d[A-Z\d]{3}\d"),
    "numeric ids": re.compile(r"\d+(\.0)?"),
}
# Among this many samples, at least one is expected to have one of a model's features.
MIN_SAMPLES_FOR_OVERLAP = 20


def get_identifier_type(feature: str) -> str:
    matches = (name for name, regex in IDENTIFIER_TYPES.items() if regex.fullmatch(feature))
    return next(matches, GENE_SYMBOL_TYPE)


def check_feature_identifiers(view: View, model: Schema, source: object) -> None:
    """Raise if a sample would be all 0 because the file names features unlike `model`."""
    if not (model.required_match_fraction and view.features):
        return
    model_features = [name for names in model.views.values() for name in names]
    type_counts = Counter(map(get_identifier_type, model_features))
    model_type = type_counts.most_common(1)[0][0]
    # A few ids of another type are normal: annotators use them for genes that have no symbol.
    model_types = {name for name, count in type_counts.items() if 5 * count >= len(model_features)}
    is_matched = np.array([name in model for name in view.features])
    has_model_type = np.array([get_identifier_type(name) in model_types for name in view.features])
    is_foreign = ~(is_matched | has_model_type)
    is_present = np.nan_to_num(view.rows.values) != 0
    foreign_counts = is_present[:, is_foreign].sum(1)
    min_count = 1 if 2 * is_foreign.sum() > len(is_foreign) else 2
    is_affected = (foreign_counts >= min_count) & (2 * foreign_counts > is_present.sum(1))
    hint = "To rename them, give a `feature_map` in a manifest."
    model_examples = format_list(model_features, 3)
    if is_affected.any():
        features = list(compress(view.features, is_foreign))
        samples = list(compress(view.rows.samples, is_affected))
        file_type = get_identifier_type(features[0])
        sample_count = format_count(len(samples), "sample")
        raise InputMismatchError(
            f"{source}: it has {file_type} ({format_list(features, 3)}), but"
            f" the model has {model_type} ({model_examples}), so they would be read as"
            f" absent for {sample_count} ({format_list(samples, 3)}). {hint}"
        )
    if not is_matched.any() and is_present.any(1).sum() >= MIN_SAMPLES_FOR_OVERLAP:
        raise InputMismatchError(
            f"{source}: none of its features ({format_list(view.features, 3)}) is one of"
            f" the model's ({model_examples}), so all {len(is_present):,} samples would be 0."
            f" {hint}"
        )
