"""The dataclasses of a manifest (cohort.yaml): a cohort's files, and how to read them."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from mocat_mlops.data.core.acceptance import check_finding_names
from mocat_mlops.data.files.glob_patterns import find_matching_files, is_pattern
from mocat_mlops.data.tables.formats import Source
from mocat_mlops.data.tables.grid import Layout
from mocat_mlops.settings.preprocessing import PreprocessingSettings

MANIFEST_FORMAT_VERSION = 1
MANIFEST_FILE_NAMES = ("cohort.yaml", "cohort.yml")

TimeUnit = Literal["days", "weeks", "months", "years"]


@dataclass(frozen=True, kw_only=True)
class GeneSets:
    """A view's `gene_sets` section: the gene sets by which its features are aggregated."""

    file: Path  # GMT
    sets: tuple[str, ...] = ()  # names or patterns such as KEGG_*; by default, all
    map: Path | None = None  # a table of features and their genes; by default a feature is a gene
    encoding: str | None = None


@dataclass(frozen=True, kw_only=True)
class FeatureMap:
    """A view's `feature_map` section: a table that renames and merges its features."""

    file: Path
    from_column: str
    to_column: str
    merge: Literal["mean", "sum"] = "mean"  # The mean keeps the scale, even of logged values.
    unlisted: Literal["keep", "drop"] = "keep"
    header: bool = True
    encoding: str | None = None
    where: str = "feature_map"  # this section's location in the manifest, for error messages


@dataclass(frozen=True, kw_only=True)
class ViewSpec(Layout):
    """One entry of `views`: a view's file, its layout and its preprocessing."""

    file: Source
    columns: tuple[str, ...] = ()  # the features to keep; by default, all
    drop_features: tuple[str, ...] = ()  # by their final names; scoring ignores it
    categorical: tuple[str, ...] = ()
    unit: str | Mapping[str, str] = ""  # of every feature, or by feature; for the model card
    sample_type: tuple[str, ...] = ()  # of TCGA's barcodes: names or codes
    mask: Path | None = None
    gene_sets: GeneSets | None = None
    feature_map: FeatureMap | None = None
    # Keys for long tables. Without `sample_column`, each file is one sample.
    sample_column: str = ""
    feature_column: tuple[str, ...] = ()  # or of AnnData's `var`; several are joined
    value_column: str = ""
    presence: bool = False  # replaces `value_column`: 1 if the pair has a row, otherwise 0
    absent: Literal["missing", "zero"] = "missing"  # the value of a pair with no row
    sequenced: Path | None = None  # lists samples, which are zeros if they have no row
    gene_panels: Path | None = None  # cBioPortal's matrix of each sample's gene panel
    modality: str = ""  # of MuData
    layer: str = ""  # of AnnData; by default, X
    dosages: bool | None = None  # read dosages instead of calls; by default, only for a .pgen
    # Rows that samples of different patients share in this view only.
    copied_rows: Literal["keep", "missing"] = "keep"
    # In the YAML file, these settings are keys of the view itself, not a nested section.
    preprocessing: PreprocessingSettings = field(default_factory=PreprocessingSettings)

    @property
    def is_long(self) -> bool:
        return bool(self.value_column or self.presence)

    @property
    def absent_is_zero(self) -> bool:
        return self.presence or self.absent == "zero"

    @property
    def required_columns(self) -> list[str]:
        return [*self.columns, *self.categorical]


@dataclass(frozen=True, kw_only=True)
class EventSpec:
    """The `labels.event` section: the status column of a survival outcome."""

    column: str
    value: tuple[str, ...] = ()  # the values that mean the event; by default, 1 or true


@dataclass(frozen=True, kw_only=True)
class TimeColumns:
    """A survival time in several columns. With `start`, all of them hold dates."""

    start: str = ""
    end: str = ""
    event: str = ""  # with `censored`, replaces `end`
    censored: str = ""

    def to_dict(self) -> dict[str, str]:
        return {key: name for key, name in asdict(self).items() if name}

    def check_keys(self) -> None:
        """Raise ValueError unless the keys form a complete time."""
        forms = (["start", "end"], ["event", "censored"], ["start", "event", "censored"])
        if list(self.to_dict()) not in forms:
            raise ValueError(
                "expected the keys `start` and `end`, for two dates; or `event` and `censored`, for"
                f" two durations. Found: {', '.join(self.to_dict()) or 'none'}."
            )


@dataclass(frozen=True, kw_only=True)
class LabelSpec(Layout):
    """The `labels` section: the labels table, and the role of each of its columns."""

    file: Source
    column: str = ""  # the class column; by default `label`, if there is no other outcome
    numeric: tuple[str, ...] = ()
    time: str | TimeColumns = ""
    time_unit: TimeUnit | None = None
    event: EventSpec | None = None
    entry: str = ""  # the column of delayed entry: durations on the scale of `time`, or dates
    classes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # labels by class name
    positive: str | None = None
    group: str | None = None  # by default, the column of that name if there is one; or `none`
    split: str | None = None  # by default, the column of that name if there is one
    site: str | None = None
    sample_type: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not self.outcome_columns:
            object.__setattr__(self, "column", "label")

    @property
    def outcome_columns(self) -> list[str]:
        """The class column, then the numeric columns, then the time and event columns."""
        return list(filter(None, [self.column, *self.numeric, *self.survival_columns]))

    @property
    def label_columns(self) -> list[str]:
        """The outcome columns, and the entry column, which may also be a feature."""
        return [*self.outcome_columns, *filter(None, [self.entry])]

    @property
    def required_columns(self) -> list[str]:
        return [*self.label_columns, *filter(None, [self.group, self.split, self.site])]

    @property
    def time_columns(self) -> list[str]:
        if isinstance(self.time, TimeColumns):
            return list(self.time.to_dict().values())
        return [self.time] if self.time else []

    @property
    def survival_columns(self) -> list[str]:
        return [*self.time_columns, self.event.column] if self.event else self.time_columns

    @property
    def has_dates(self) -> bool:
        """Whether `time_columns` hold dates, and not durations."""
        return isinstance(self.time, TimeColumns) and bool(self.time.start)


@dataclass(frozen=True, kw_only=True)
class SampleMap:
    """The `sample_map` section: a table that maps the files' sample ids to the cohort's."""

    file: Path
    from_column: str
    to_column: str
    # Which to keep of a file's ids that map to one sample. "first" is in alphabetical order.
    keep: Literal["all", "first"] = "all"
    # With `keep: first`: rows with these values sort first.
    prefer: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    order_by: str = ""  # with `keep: first`: the column that breaks ties; by default, `from_column`
    drop_rows: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    encoding: str | None = None


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """A parsed manifest. Each field except `path` is a top-level key of the file."""

    name: str
    views: Mapping[str, ViewSpec]
    labels: LabelSpec | None = None
    cohorts: tuple[Path, ...] = ()  # to pool: directories or manifests. Then there is no view
    id_length: int | None = None
    sample_map: SampleMap | None = None
    missing: tuple[str, ...] = ()  # missing-value codes, added to those of each table
    encoding: str | None = None  # the default for each file
    sample_type: tuple[str, ...] = ()  # the default for each view and for the labels
    accept: tuple[str, ...] = ()  # names of findings that would otherwise stop a command
    format: int = MANIFEST_FORMAT_VERSION
    path: Path | None = None  # of the manifest file, if there is one

    def __post_init__(self) -> None:
        check_finding_names(self.accept)

    def list_files(self) -> list[Path]:
        """Return the paths of the tables in the manifest, then the files that match patterns."""
        views = self.views.values()
        sources = [spec.file for spec in (*views, self.labels, self.sample_map) if spec]
        sources += [view.gene_sets.map for view in views if view.gene_sets and view.gene_sets.map]
        sources += [view.feature_map.file for view in views if view.feature_map]
        sources += [view.sequenced for view in views if view.sequenced]
        sources += [view.gene_panels for view in views if view.gene_panels]
        paths = [source for source in sources if isinstance(source, Path)]
        patterns = filter(is_pattern, paths)
        return paths + [path for pattern in patterns for _, path in find_matching_files(pattern)]
