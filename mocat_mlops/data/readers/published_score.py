"""A published signature or score, which a validation compares with the models and never refits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mocat_mlops import limits
from mocat_mlops.data.core.cohort import Cohort
from mocat_mlops.data.core.name_matching import NameIndex, find_duplicate_names
from mocat_mlops.data.tables.formats import Source, open_grid
from mocat_mlops.data.tables.grid import Grid, Layout
from mocat_mlops.errors import InputMismatchError, MocatError, format_list
from mocat_mlops.outcomes.base import Array
from mocat_mlops.text import make_level_key

SIGNATURE_COLUMNS = ("feature", "coefficient")
SCORE_COLUMNS = ("sample", "score")
COHORT_COLUMN = "cohort"
INTERCEPT_NAMES = ("intercept", "(intercept)")
# Of a signature's absolute coefficients: a cohort or a sample with more missing gets no score.
MAX_MISSING_WEIGHT = 0.5


class SignatureCoverage(NamedTuple):
    """How much of a signature a cohort has."""

    feature_count: int
    absent_features: Sequence[str]
    absent_weight: float  # their fraction of the sum of the absolute coefficients
    imputed_fraction: float  # of the scored samples' values of the other features


class SampleScores(NamedTuple):
    values: Array  # [samples], NaN for a sample with no score
    coverage: SignatureCoverage | None = None  # None unless the scores are from a signature


@dataclass(frozen=True)
class Signature:
    """A weighted sum of raw values. A term is a feature, or `feature=level` for a category."""

    source: str
    coefficient_by_term: Mapping[str, float]
    intercept: float = 0.0

    def compute_scores(self, cohort: Cohort, samples: Sequence[str], force: bool) -> SampleScores:
        """Score `samples`. An absent feature adds 0, and a missing value is the cohort's median.

        Unless `force` is set, raise if over `MAX_MISSING_WEIGHT` of the signature is absent.
        """
        terms = np.array(list(self.coefficient_by_term))
        coefficients = np.array(list(self.coefficient_by_term.values()))
        row_by_sample = {sample: row for row, sample in enumerate(cohort.samples)}
        rows = np.array([row_by_sample.get(sample, -1) for sample in samples])
        values = self._encode_terms(cohort)[rows]
        values[rows < 0] = np.nan

        is_present = ~np.isnan(values).all(0)
        weights = abs(coefficients) / abs(coefficients).sum()
        absent_terms = terms[~is_present].tolist()
        absent_weight = float(weights[~is_present].sum())
        if not weights[is_present].any():
            raise MocatError(
                f"{self.source}: none of its features ({format_list(terms, 3)}) is in"
                f" {cohort.name}, which has {format_list(cohort.schema.columns, 3)}."
            )
        if absent_weight > MAX_MISSING_WEIGHT and not force:
            raise InputMismatchError(
                f"{self.source}: {cohort.name} lacks {len(absent_terms):,} of its {len(terms):,}"
                f" features ({format_list(absent_terms, 3)}), which have {absent_weight:.0%} of"
                " its absolute coefficients."
            )

        values = values[:, is_present]
        is_missing = np.isnan(values)
        missing_weights = np.average(is_missing, 1, weights[is_present])
        is_scored = missing_weights <= MAX_MISSING_WEIGHT
        imputed_values = np.where(is_missing, np.nanmedian(values, 0), values)
        scores = imputed_values @ coefficients[is_present] + self.intercept
        imputed_fraction = is_missing[is_scored].sum() / max(is_missing[is_scored].size, 1)
        coverage = SignatureCoverage(len(terms), absent_terms, absent_weight, imputed_fraction)
        return SampleScores(np.where(is_scored, scores, np.nan), coverage)

    def _encode_terms(self, cohort: Cohort) -> Array:
        """Return the value of each term, [samples, terms], with NaN for an absent feature."""
        schema = cohort.schema
        parsed_terms = [
            (term, "") if term in schema else term.partition("=")[::2]
            for term in self.coefficient_by_term
        ]
        features = {feature: feature for feature, _ in parsed_terms}
        feature_by_column = schema.match_names(features, self.source)
        column_by_feature = {feature: column for column, feature in feature_by_column.items()}
        values = np.full((len(cohort.samples), len(parsed_terms)), np.nan)
        for index, (feature, level) in enumerate(parsed_terms):
            if (column := column_by_feature.get(feature)) is None:
                continue
            cells = cohort.values[:, column]
            levels = schema.levels.get(column, ())
            if bool(levels) != bool(level):
                kind, example = ("a category", f"={levels[0]}") if levels else ("a number", "")
                raise MocatError(
                    f"{self.source}: '{feature}' is {kind} in {cohort.name}. Write it as"
                    f" '{feature}{example}'."
                )
            if not level:
                values[:, index] = cells
            elif make_level_key(level) in (level_keys := list(map(make_level_key, levels))):
                is_level = cells == level_keys.index(make_level_key(level))
                values[:, index] = np.where(np.isnan(cells), np.nan, is_level)
        return values


@dataclass(frozen=True)
class ScoreTable:
    """Scores that were computed elsewhere."""

    source: str
    score_by_sample: Mapping[tuple[str, str], float]  # by cohort, or "" for any, and sample ID

    def get_scores(self, cohort_name: str, samples: Sequence[str]) -> SampleScores:
        scores = self.score_by_sample
        values = [
            scores.get((cohort_name, sample), scores.get(("", sample), np.nan))
            for sample in samples
        ]
        return SampleScores(np.array(values))

    def check_unambiguous(self, samples_by_cohort: Mapping[str, Sequence[str]]) -> None:
        """Raise MocatError if a row without a cohort matches samples of several cohorts."""
        matched_samples = (
            sample
            for samples in samples_by_cohort.values()
            for sample in samples
            if ("", sample) in self.score_by_sample
        )
        if shared_samples := find_duplicate_names(matched_samples):
            raise MocatError(
                f"{self.source}: several cohorts have the sample IDs"
                f" {format_list(shared_samples, 3)}. Add a column '{COHORT_COLUMN}' with each row's"
                f" cohort: {format_list(samples_by_cohort, 12)}."
            )


type PublishedScore = Signature | ScoreTable


def read_published_score(source: Source) -> PublishedScore:
    """Read a table with the columns `feature,coefficient`, or `sample,score` and maybe `cohort`."""
    grid = open_grid(source, Layout(), (*SIGNATURE_COLUMNS, *SCORE_COLUMNS))
    column_names = NameIndex(grid.columns)
    is_signature = all(name in column_names for name in SIGNATURE_COLUMNS)
    if is_signature == all(name in column_names for name in SCORE_COLUMNS):
        raise grid.make_error(
            "expected either the columns feature and coefficient, or sample and score; found"
            f" {format_list(grid.columns)}."
        )
    if not is_signature:
        key_columns = [name for name in (COHORT_COLUMN, "sample") if name in column_names]
        scores = _read_numbers(grid, key_columns, "score")
        score_by_sample = {("".join(key[:-1]), key[-1]): score for key, score in scores.items()}
        return ScoreTable(grid.source, score_by_sample)

    coefficients = _read_numbers(grid, ["feature"], "coefficient")
    coefficient_by_term = {}
    intercept = 0.0
    for (term,), coefficient in coefficients.items():
        if np.isnan(coefficient):
            raise grid.make_error(f"the feature '{term}' has no coefficient.")
        if term.casefold() in INTERCEPT_NAMES:
            intercept += coefficient
        elif coefficient:
            coefficient_by_term[term] = coefficient
    if not coefficient_by_term:
        raise grid.make_error("no feature has a coefficient other than 0.")
    return Signature(grid.source, coefficient_by_term, intercept)


def _read_numbers(
    grid: Grid, key_columns: Sequence[str], number_column: str
) -> dict[tuple[str, ...], float]:
    """Return each row's number, or NaN if it is missing, by its cells in `key_columns`."""
    number_by_key: dict[tuple[str, ...], float] = {}
    batches = grid.iter_batches(
        grid.get_column_indices(key_columns), grid.get_column_indices([number_column])
    )
    for text, values, invalid_text in batches:
        for row, key in enumerate(zip(*text, strict=True)):
            number = float(values[row, 0])
            invalid_cell = "" if invalid_text is None else invalid_text[row, 0]
            if invalid_cell or np.isinf(number):
                raise grid.make_error(
                    f"the {number_column} of '{key[-1]}' is '{invalid_cell or number}', which is"
                    " not a finite number."
                )
            if key in number_by_key:
                raise grid.make_error(f"two rows have the {key_columns[-1]} '{key[-1]}'. Keep one.")
            if key[-1]:
                number_by_key[key] = number
            elif not np.isnan(number):
                raise grid.make_error(f"the {number_column} {number:g} has no {key_columns[-1]}.")
        limits.check_count(grid.source, len(number_by_key), limits.MAX_FEATURES, "rows")
    return number_by_key
