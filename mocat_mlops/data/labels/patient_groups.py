"""Detection of samples from the same patient, from the labels table's columns and ids."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import groupby

from mocat_mlops.data.manifest import tcga_barcodes
from mocat_mlops.data.tables.number_format import NUMBER
from mocat_mlops.data.tables.orientation import is_text
from mocat_mlops.data.tables.table import Table

NO_GROUP = "none"
# These match a column's name as lower-case words: bcr_patient_barcode, PatientID.
_ID_WORDS = r"id|ids|identifier|no|nr|num|number|code|name|barcode|uuid|key"
_PERSON_WORDS = (
    r"subject|subj|patient|participant|donor|individual|indiv|person|volunteer|proband|animal|mouse"
)
PERSON_NAME = re.compile(
    rf"({_PERSON_WORDS})s?|(.* )?"
    rf"({_PERSON_WORDS}|pat|pt|case|host|family|twin|pair|household) ?(submitter )?"
    rf"({_ID_WORDS})|(.* )?(u?subjid|pid|iid|eid|rid|mrn|patno|projid)"
)
ID_NAME = re.compile(r"(.* )?(id|identifier)")
COVARIATE_NAME = re.compile(
    r"\b(age|birth|dob|date|time\w*|(hour|day|week|month|year)s?|visit|site|cent(er|re)|hospital"
    r"|clinic|institution|lab|tss|batch|plate|well|run|lane|flow ?cell|slide|chip|sentrix|array"
    r"|position|pool|lot|box|index|stage|grade|tnm|score|icd\w*|histolog\w*|diagnosis|\w*type"
    r"|cluster|mutation|variant|allele|hla|zip\w*|post(al| ?code)|dose|drug|treatment|doi"
    r"|row|col|column|fold|order|replicate|channel|plex|tmt"
    r"|n|counts?|genes|reads|depth|size)\b"
)
TOKEN = re.compile(r"[A-Za-z0-9][-\w.#/]*", re.ASCII)
# Fractions, ranges and dates.
QUANTITY = re.compile(
    r"\d*\.\d+(e[-+]?\d+)?|\d{1,3}-\d{1,3}|\d{1,4}([-./])(\d\d?|[a-z]{3})\2\d{1,4}(T.*)?"
    r"|(19|20)\d\d(-?[01]\d(-?[0-3]\d)?|-?[QW]\d+)|\d{0,2}[a-z]{3}(?<=jan|feb|mar|apr|may|jun|jul"
    r"|aug|sep|oct|nov|dec)-?\d{2,4}",
    re.IGNORECASE,
)
# years, and Excel's days from 1990 to 2040
DATE_NUMBER_RANGES = (range(1900, 2100), range(32_874, 51_136))
# Limits for a column that is not named like a person's id. The second is an average.
MIN_ID_COUNT = 8
MAX_ROWS_PER_ID = 12
MAX_COLUMN_COUNT = 1000  # A wider table is also an assay, so only its column names are examined.


def normalize_column_name(name: str) -> str:
    """Return `name` as lower-case words separated by spaces: PatientID becomes "patient id"."""
    spaced_name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return " ".join(re.findall(r"[a-z]+", spaced_name.lower()))


def list_candidate_id_columns(table: Table, used_columns: Collection[str]) -> list[str]:
    """Return the unused columns that could hold person ids, judged by name and first cells.

    Columns that match `PERSON_NAME` come first.
    """
    columns = table.get_data_columns()
    used_names = {name.lower() for name in used_columns}
    name_counts = Counter(columns.values())
    name_matches = []
    content_matches = []
    for index, name in columns.items():
        if not name or name_counts[name] > 1 or name.lower() in used_names:
            continue
        name_words = normalize_column_name(name)
        if PERSON_NAME.fullmatch(name_words):
            name_matches.append(name)
        elif len(columns) <= MAX_COLUMN_COUNT and not COVARIATE_NAME.search(name_words):
            cells = table.grid.get_preview(index)
            if 2 * sum(map(_is_possible_id, cells)) > len(cells):
                content_matches.append(name)
    return name_matches + content_matches


def _is_possible_id(cell: str) -> bool:
    return bool(TOKEN.fullmatch(cell)) and not QUANTITY.fullmatch(cell)


def find_ungrouped_person_column(
    columns: Mapping[str, Mapping[str, str]], groups: Mapping[str, str]
) -> tuple[str, str] | None:
    """Find the first of `columns` with a person whose samples are in different `groups`.

    Return its name and a description of its id counts, or None. Each column is keyed by sample.
    """
    for name, person_by_sample in columns.items():
        person_group_pairs = {
            (person, groups.get(sample) or sample)
            for sample, person in person_by_sample.items()
            if person
        }
        ids = list(filter(None, person_by_sample.values()))
        if len(person_group_pairs) > len(set(ids)) and _has_repeated_person_ids(
            name, list(person_by_sample.values())
        ):
            return name, f"{len(ids):,} samples have {len(set(ids)):,} different ids"
    return None


def _has_repeated_person_ids(name: str, cells: Sequence[str]) -> bool:
    """Return whether the column `name` holds person ids, some of them on several rows."""
    counts = Counter(filter(None, cells))
    name_words = normalize_column_name(name)
    row_count = counts.total()
    if PERSON_NAME.fullmatch(name_words):
        return len(counts) > 2  # With two values, it is a flag such as patient or control.
    if len(counts) < max(MIN_ID_COUNT, row_count / MAX_ROWS_PER_ID) or 2 * row_count < len(cells):
        return False
    if max(counts.values()) > max(row_count / 4, 2):
        return False
    if ID_NAME.fullmatch(name_words):
        return True
    if any(
        all(cell.isdecimal() and int(cell[:9]) in date_range for cell in counts)
        for date_range in DATE_NUMBER_RANGES
    ):
        return False
    # A measurement's values are not all repeated equally often, as in a study with fixed visits.
    modal_repeat_count, match_count = Counter(counts.values()).most_common(1)[0]
    if modal_repeat_count > 1 and match_count >= 0.8 * len(counts):
        return True
    if any(map(NUMBER.fullmatch, counts)) and not is_text(list(counts)):
        return row_count >= 1.5 * len(counts) and _has_serial_numbers(list(filter(None, cells)))
    # Ids follow one pattern, such as P001, or are long codes, such as UUIDs.
    pattern_counts = Counter(
        re.sub(r"\d+", "0", re.sub(r"[^\W\d]+", "a", value)) for value in counts
    )
    pattern, match_count = pattern_counts.most_common(1)[0]
    is_numbered = "0" in pattern and match_count >= 0.9 * len(counts)
    is_long_code = len(set(map(len, counts))) == 1 and min(map(len, counts)) >= 8
    return is_numbered or is_long_code


def _has_serial_numbers(cells: Sequence[str]) -> bool:
    """Return whether `cells` are long numbers of one length, or count up as 1, 1, 2, 3, 3."""
    if not all(map(str.isdecimal, cells)):
        return False
    if len(set(map(len, cells))) == 1 and len(cells[0]) >= 4:
        return True
    runs = [cell for cell, _ in groupby(cells)]
    return any(runs == [str(start + offset) for offset in range(len(runs))] for start in (0, 1))


def merge_tcga_patient_groups(
    samples: Collection[str], groups: Mapping[str, str]
) -> dict[str, str]:
    """Return `groups`, merged so that all TCGA barcodes of one patient are in one group."""
    patient_by_sample = {
        sample: patient for sample in samples if (patient := tcga_barcodes.get_patient_id(sample))
    }
    merged_groups = {
        sample: groups.get(sample) or patient_by_sample.get(sample, "") for sample in samples
    }
    samples_by_patient = defaultdict(list)
    for sample, patient in patient_by_sample.items():
        samples_by_patient[patient].append(sample)
    for patient_samples in samples_by_patient.values():
        group_names = {merged_groups[sample] for sample in patient_samples}
        if len(group_names) > 1:
            merged_groups = {
                sample: min(group_names) if group in group_names else group
                for sample, group in merged_groups.items()
            }
    return merged_groups
