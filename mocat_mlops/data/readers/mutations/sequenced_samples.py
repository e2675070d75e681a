"""The `sequenced` list: samples that have no row because they have no mutation."""

import logging
import re
from collections.abc import Container, Sequence

import numpy as np

from mocat_mlops.data.core.sample_matrix import SampleMatrix
from mocat_mlops.data.manifest import tcga_barcodes
from mocat_mlops.errors import MocatError, format_list

log = logging.getLogger(__name__)


def match_sequenced_ids(samples: Sequence[str], sequenced: Sequence[str]) -> dict[str, str]:
    """Map each of `samples` that is a longer form of a `sequenced` id to that id.

    A TCGA barcode matches its sample-level prefix. Any other id matches a prefix that ends at a
    separator, and only if every one of `samples` does.
    """
    listed = set(sequenced)
    listed_by_sample = {}
    for sample in samples:
        if sample in listed:
            continue
        prefixes = [sample[: match.start()] for match in re.finditer(r"[-_.]", sample)]
        if tcga_barcodes.get_type_code(sample):
            # A patient-level prefix would merge a patient's tumour with other tissues.
            prefixes = [sample[: tcga_barcodes.LENGTH_WITH_TYPE], *prefixes[3:]]
        if matches := [prefix for prefix in prefixes if prefix in listed]:
            listed_by_sample[sample] = matches[-1]
    if len(listed_by_sample) == len(samples):
        return listed_by_sample
    return {
        name: prefix
        for name, prefix in listed_by_sample.items()
        if tcga_barcodes.get_type_code(name)
    }


def add_sequenced_samples(
    rows: SampleMatrix, sequenced: Sequence[str], expected: Container[str] | None, source: object
) -> SampleMatrix:
    """Return `rows` under the ids of `sequenced`, with zeros for the ids that have no row."""
    listed_by_sample = match_sequenced_ids(rows.samples, sequenced)
    if expected is not None:
        # The manifest may address a sample by its longer id, as a `sample_map` of aliquots does.
        listed_by_sample = {
            sample: listed
            for sample, listed in listed_by_sample.items()
            if sample not in expected
            or (listed in expected and tcga_barcodes.get_type_code(sample))
        }
    renamed = [listed_by_sample.get(sample, sample) for sample in rows.samples]
    # A listed barcode may also be a patient's, or longer than the barcode in the rows.
    listed_barcodes = list(filter(tcga_barcodes.get_type_code, sequenced))
    aliases = {
        *map(tcga_barcodes.get_patient_id, renamed),
        *match_sequenced_ids(listed_barcodes, renamed),
    }
    unmutated = [sample for sample in sequenced if sample not in aliases]
    if expected is not None and renamed:
        has_expected_row = any(sample in expected for sample in renamed)
        if not has_expected_row and any(sample in expected for sample in unmutated):
            raise MocatError(
                f"{source}: its ids ({format_list(renamed, 2)}) match neither the labels nor"
                f" `sequenced` ({format_list(sequenced, 2)}), so every sample would be 0."
                " Match them with `id_length` or a `sample_map`."
            )
    if listed_by_sample:
        example = next(iter(listed_by_sample.items()))
        log.info("%s: ids such as '%s' were taken to be '%s' of `sequenced`.", source, *example)
    unique_samples = dict.fromkeys([*renamed, *unmutated])
    index_by_sample = {sample: index for index, sample in enumerate(unique_samples)}
    if list(index_by_sample) == rows.samples:
        return rows
    values = np.zeros((len(index_by_sample), rows.values.shape[1]), np.float32)
    is_filled = np.zeros(len(values), bool)
    for sample, row in zip(renamed, rows.values, strict=True):
        index = index_by_sample[sample]
        values[index] = np.fmax(values[index], row) if is_filled[index] else row
        is_filled[index] = True
    return SampleMatrix(list(index_by_sample), values)
