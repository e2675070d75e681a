"""Mapping of a file's sample ids to the cohort's, such as TCGA barcodes to patient ids."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from itertools import compress

from mocat_mlops.data.core.ledger import collect_exclusions, record_exclusion
from mocat_mlops.data.core.name_matching import (
    NameIndex,
    convert_to_r_names,
    find_duplicate_names,
    normalize_id,
)
from mocat_mlops.data.core.sample_matrix import SampleMatrix
from mocat_mlops.data.files.glob_patterns import convert_to_regex
from mocat_mlops.data.manifest import tcga_barcodes
from mocat_mlops.data.manifest.models import LabelSpec, Manifest, SampleMap, ViewSpec
from mocat_mlops.data.tables.grid import Layout
from mocat_mlops.data.tables.mapping_table import read_pairs
from mocat_mlops.errors import MocatError, format_list

log = logging.getLogger(__name__)


class SampleIdMapper:
    """Applies a manifest's `sample_map`, `id_length` and `sample_type` to the ids in its files.

    `sample in mapper` tests whether a file's id maps to one of the ids in `set_expected_ids`.
    """

    def __init__(self, manifest: Manifest) -> None:
        self._id_length = manifest.id_length or None
        self._expected_ids = NameIndex(())
        self._expected_by_key: dict[tuple[str, ...], str] = {}
        self._id_map: dict[str, str] = {}
        # For each inferred sample type, the manifest section of the first table with that type.
        self._section_by_sample_type: dict[str, str] = {}
        self._keeps_first = bool(manifest.sample_map and manifest.sample_map.keep == "first")
        self._dropped_ids: dict[str, str] = {}  # the map's rows that `drop_rows` excludes
        self._rank_by_id: dict[str, tuple[int, str]] = {}
        self._listed_by_r_name: dict[str, str] = {}
        if spec := manifest.sample_map:
            columns = (spec.from_column, spec.to_column)
            layout = Layout(id_column=columns, encoding=spec.encoding, drop_rows=spec.drop_rows)
            with collect_exclusions():  # They are counted for each view that has them.
                pairs = list(read_pairs(spec.file, layout))
            for file_id, cohort_id in pairs:
                if cohort_id and self._id_map.setdefault(file_id, cohort_id) != cohort_id:
                    raise MocatError(
                        f"{spec.file}: '{file_id}' maps to both '{self._id_map[file_id]}' and"
                        f" '{cohort_id}'. Keep one."
                    )
            self._dropped_ids = _read_dropped_ids(spec, self._id_map)
            self._rank_by_id = _rank_ids(spec)
            # A view that went through R has the listed ids as R spells them.
            self._listed_by_r_name = _index_by_r_name(list(self._id_map))

    def set_expected_ids(self, samples: Iterable[str]) -> None:
        """Set the cohort ids against which the ids of later files are matched."""
        self._expected_ids = NameIndex(samples)
        self._expected_by_key = _index_by_normalized_id(self._expected_ids.exact_names)

    def __contains__(self, sample: object) -> bool:
        if not isinstance(sample, str):
            return False
        mapped_id = self.map_id(sample)
        return mapped_id in self._expected_ids or normalize_id(mapped_id) in self._expected_by_key

    def map_id(self, sample: str) -> str:
        """Return the file's id `sample` after applying `sample_map` and `id_length`."""
        listed_id = self._find_listed_id(sample)
        mapped_id = self._id_map.get(listed_id) or self._dropped_ids.get(listed_id, sample)
        return mapped_id[: self._id_length]

    def _find_listed_id(self, sample: str) -> str:
        """Return the form of `sample` that the `sample_map` lists, or else `sample` itself."""
        if not self._id_map or sample in self._id_map:
            return sample
        if sample in self._listed_by_r_name:
            return self._listed_by_r_name[sample]
        prefix = sample[: tcga_barcodes.LENGTH_WITH_TYPE]
        return prefix if prefix in self._id_map and tcga_barcodes.get_type_code(sample) else sample

    def _exclude_dropped(self, samples: Sequence[str], keep_mask: Sequence[bool]) -> list[bool]:
        """Return `keep_mask` without the samples that `drop_rows` of the map excludes."""
        dropped = [sample for sample in compress(samples, keep_mask) if sample in self._dropped_ids]
        record_exclusion("sample", "by `drop_rows` of the `sample_map`", dropped)
        pairs = zip(samples, keep_mask, strict=True)
        return [is_retained and sample not in self._dropped_ids for sample, is_retained in pairs]

    def _get_sort_key(self, sample: str) -> tuple[int, str, str]:
        return *self._rank_by_id.get(self._find_listed_id(sample), (0, sample)), sample

    def map_label_ids(self, samples: Sequence[str], spec: LabelSpec) -> dict[str, str]:
        """Return the cohort id for each of the labels table's `samples` that is retained."""
        keep_mask = self._filter_by_sample_type(samples, "labels", spec)
        keep_mask = self._exclude_dropped(samples, keep_mask)
        file_ids = list(compress(samples, keep_mask))
        return dict(zip(file_ids, self._map_ids(file_ids, spec.file), strict=True))

    def map_view_ids(self, matrix: SampleMatrix, view: str, spec: ViewSpec) -> SampleMatrix:
        """Return the retained rows of a view's `matrix`, with the cohort's ids."""
        keep_mask = self._filter_by_sample_type(matrix.samples, f"views.{view}", spec)
        keep_mask = self._exclude_dropped(matrix.samples, keep_mask)
        ranked_ids = list(compress(matrix.samples, keep_mask)) if self._keeps_first else []
        ranked_ids.sort(key=self._get_sort_key)
        first_by_cohort_id = {self.map_id(sample): sample for sample in reversed(ranked_ids)}
        if surplus_ids := set(ranked_ids) - set(first_by_cohort_id.values()):
            pairs = zip(matrix.samples, keep_mask, strict=True)
            keep_mask = [is_retained and sample not in surplus_ids for sample, is_retained in pairs]
            reason = "as not the first sample of their patient"
            record_exclusion("sample", reason, sorted(surplus_ids))
        cohort_ids = self._map_ids(list(compress(matrix.samples, keep_mask)), spec.file)
        return SampleMatrix(
            cohort_ids, matrix.values if all(keep_mask) else matrix.values[keep_mask]
        )

    def _filter_by_sample_type(
        self, samples: Sequence[str], section: str, spec: LabelSpec | ViewSpec
    ) -> list[bool]:
        """Return a mask of the `samples` whose TCGA sample type is requested or inferred.

        This prevents a patient's normal tissue from being used as the tumour. `section` is the
        table's key in the manifest, for messages.
        """
        codes = list(map(tcga_barcodes.get_type_code, samples))
        requested_types = set(spec.sample_type)
        if not requested_types:
            # A barcode that is listed in `sample_map` is exempt, as the user has selected it.
            is_type_truncated = (
                self._id_length is not None and self._id_length < tcga_barcodes.LENGTH_WITH_TYPE
            )
            pairs = zip(samples, codes, strict=True)
            codes = [
                code if is_type_truncated and sample not in self._id_map else ""
                for sample, code in pairs
            ]
        if not any(codes) or "any" in requested_types:
            return [True] * len(samples)
        requested_types = requested_types or {
            self._infer_sample_type(list(filter(None, codes)), section, spec)
        }
        keep_mask = [
            not code or bool(requested_types & {code, tcga_barcodes.get_type_name(code)})
            for code in codes
        ]
        type_list = format_list(sorted(requested_types))
        if not any(keep_mask):
            raise MocatError(
                f"{spec.file} has no sample of type {type_list}, only"
                f" {describe_types(codes)}. Set `sample_type` under {section}."
            )
        excluded_ids = [
            sample
            for sample, is_retained in zip(samples, keep_mask, strict=True)
            if not is_retained
        ]
        reason = f"by `sample_type`, as not of sample type {type_list}"
        record_exclusion("sample", reason, excluded_ids)
        return keep_mask

    def _infer_sample_type(
        self, codes: Sequence[str], section: str, spec: LabelSpec | ViewSpec
    ) -> str:
        """Return the sample type to retain if the manifest names none. Raise if it is ambiguous."""
        counts = Counter(map(tcga_barcodes.get_type_name, codes))
        majority_type = max(tcga_barcodes.SAMPLE_TYPES, key=counts.__getitem__)
        # In the labels table, the sample type may be the outcome.
        if len(counts) > 1 and (majority_type != "tumour" or isinstance(spec, LabelSpec)):
            raise MocatError(
                f"{spec.file} has samples of several types ({describe_types(codes)}), which"
                f" `id_length` would mix. Under {section}, add `sample_type: tumour` or"
                " `sample_type: normal`; or, to keep them as separate samples, write"
                " `id_length: 15`."
            )
        if is_germline(codes):
            log.info("%s: its samples are normal blood, and are taken as germline.", spec.file)
            return majority_type
        self._section_by_sample_type.setdefault(majority_type, section)
        if len(self._section_by_sample_type) > 1:
            summary = " and ".join(
                f"{type_section} has {sample_type} samples"
                for sample_type, type_section in self._section_by_sample_type.items()
            )
            non_tumour_type = max(
                self._section_by_sample_type, key=tcga_barcodes.SAMPLE_TYPES.index
            )
            non_tumour_section = self._section_by_sample_type[non_tumour_type]
            raise MocatError(
                f"By their barcodes, {summary}, which `id_length` would join. If that is meant, add"
                f" `sample_type: {non_tumour_type}` under {non_tumour_section}."
            )
        return majority_type

    def _restore_r_names(self, ids: list[str], source: object) -> list[str]:
        """Match the ids that R's make.names changed, in either `ids` or the expected ids.

        R changes only invalid names, such as 100 to X100, so the others still match exactly.
        """
        unmatched = [sample for sample in ids if sample not in self._expected_ids.exact_names]
        unclaimed = sorted(self._expected_ids.exact_names.difference(ids))
        if not (unmatched and unclaimed):
            return ids
        expected_by_id = {}
        if convert_to_r_names(ids) == ids:
            expected_by_id = _index_by_r_name(unclaimed)
        elif convert_to_r_names(expected := list(self._expected_ids.exact_names)) == expected:
            id_by_r_name = _index_by_r_name(unmatched)
            expected_by_id = {
                id_by_r_name[name]: name for name in unclaimed if name in id_by_r_name
            }
        renamed = {
            sample: expected_by_id[sample] for sample in unmatched if sample in expected_by_id
        }
        if renamed:
            example = next(iter(renamed.items()))
            log.info("%s: ids such as '%s' were taken to be '%s'.", source, *example)
        return [renamed.get(sample, sample) for sample in ids]

    def _match_normalized_ids(self, ids: list[str], source: object) -> list[str]:
        """Match the ids that differ only by letter case, separators or leading zeros."""
        if not self._expected_by_key or self._expected_ids.exact_names.issubset(ids):
            return ids
        renamed = {
            sample: expected
            for key, sample in _index_by_normalized_id(set(ids)).items()
            if (expected := self._expected_by_key.get(key, sample)) != sample
        }
        if renamed:
            example = min(renamed.items())
            log.info("%s: ids such as '%s' were taken to be '%s'.", source, *example)
        return [renamed.get(sample, sample) for sample in ids]

    def _map_ids(self, samples: Sequence[str], source: object) -> list[str]:
        """Return the cohort id of each of `samples`. Raise if two map to the same id."""
        ids = list(map(self.map_id, samples))
        # a1 and A1 may be two patients, so match by spelling only if no id matches exactly.
        if self._expected_ids.exact_names.isdisjoint(ids):
            respelled_ids = [self._expected_ids.find_name(sample) or sample for sample in ids]
            for original_id, respelled_id in zip(ids, respelled_ids, strict=True):
                if original_id != respelled_id:
                    message = "%s: ids such as '%s' were taken to be '%s'."
                    log.info(message, source, original_id, respelled_id)
                    break
            ids = respelled_ids
        ids = self._match_normalized_ids(self._restore_r_names(ids, source), source)
        first_index_by_id: dict[str, int] = {}
        for index, cohort_id in enumerate(ids):
            if first_index_by_id.setdefault(cohort_id, index) == index:
                continue
            first_id = samples[first_index_by_id[cohort_id]]
            second_id = samples[index]
            advice = "list it in a `sample_map` in place of `id_length`"
            if first_id in self._id_map and second_id in self._id_map:
                advice = "add `keep: first` to the `sample_map`"
            codes = set(map(tcga_barcodes.get_type_code, (first_id, second_id))) - {""}
            if len(codes) > 1:
                advice = f"add `sample_type: {min(codes)}` to the manifest, for that table"
            raise MocatError(
                f"{source}: '{first_id}' and '{second_id}' are both sample '{cohort_id}'. To keep"
                f" just one, {advice}."
            )
        return ids


def _index_by_normalized_id(ids: Collection[str]) -> dict[tuple[str, ...], str]:
    """Return `ids` by `normalize_id`. It is empty if two collide: spelling is significant."""
    id_by_key = {normalize_id(sample): sample for sample in ids}
    return id_by_key if len(id_by_key) == len(ids) else {}


def _index_by_r_name(names: Sequence[str]) -> dict[str, str]:
    """Return `names` by their spelling in R, without those that share one."""
    r_names = convert_to_r_names(names)
    ambiguous = set(find_duplicate_names(r_names))
    pairs = zip(r_names, names, strict=True)
    return {r_name: name for r_name, name in pairs if r_name not in ambiguous}


def _read_map_column(spec: SampleMap, column: str) -> Iterator[tuple[str, str]]:
    """Yield the `from_column` and `column` of every row of the map."""
    layout = Layout(id_column=(spec.from_column, column), encoding=spec.encoding)
    return read_pairs(spec.file, layout)


def _read_dropped_ids(spec: SampleMap, retained_ids: Container[str]) -> dict[str, str]:
    """Return the mapping of the rows that `spec.drop_rows` excludes."""
    pairs = _read_map_column(spec, spec.to_column) if spec.drop_rows else ()
    return {
        file_id: cohort_id
        for file_id, cohort_id in pairs
        if cohort_id and file_id not in retained_ids
    }


def _rank_ids(spec: SampleMap) -> dict[str, tuple[int, str]]:
    """Return each id's sort key: the count of `prefer` rules that it fails, then `order_by`."""
    if not (spec.prefer or spec.order_by):
        return {}
    failure_counts = Counter[str]()
    for column, patterns in spec.prefer.items():
        regex = re.compile("|".join(map(convert_to_regex, patterns)), re.IGNORECASE)
        pairs = _read_map_column(spec, column)
        failure_counts.update({file_id for file_id, cell in pairs if not regex.fullmatch(cell)})
    pairs = _read_map_column(spec, spec.order_by or spec.to_column)
    return {file_id: (failure_counts[file_id], cell) for file_id, cell in pairs}


def is_germline(codes: Sequence[str]) -> bool:
    """Return whether the type `codes` are all normal, and at least half are normal blood.

    TCGA genotyped normal blood, and other normal tissue from the patients who gave none.
    """
    is_normal = set(map(tcga_barcodes.get_type_name, codes)) == {"normal"}
    return is_normal and 2 * codes.count(tcga_barcodes.BLOOD_NORMAL_CODE) >= len(codes)


def describe_types(codes: Iterable[str]) -> str:
    """Return the count of each sample type code, such as "3 tumour (01), 1 normal (11)"."""
    counts = sorted(Counter(filter(None, codes)).items())
    return ", ".join(
        f"{count} {tcga_barcodes.get_type_name(code)} ({code})" for code, count in counts
    )
