"""Limits on the size of inputs. Each maximum is well above that of any real cohort."""

from mocat_mlops.errors import MocatError

MAX_SAMPLES = 2_000_000  # in one file
MAX_TRAINING_SAMPLES = 50_000  # The fused network's time is quadratic in this.
MAX_GRAPH_SAMPLES = 3_000  # for the comparators that use a dense pairwise matrix
MAX_JOINT_PREDICTIONS = 4_096  # MOGONET's classes ** views
MAX_FEATURES = 5_000_000  # in one file
MAX_VALUES = 1_000_000_000  # held in memory, at 4 bytes each
MAX_LONG_TABLE_ROWS = 1_000_000_000  # in a view's tables with one row per sample and feature
# Held in memory from a spreadsheet, or as strings from a table with samples in columns.
MAX_TEXT_CELLS = 30_000_000
MAX_CLASSES = 100
MIN_STRATUM_SIZE = 2  # training patients per class: one to train on while another validates
# With fewer rows, a test of a site's means detects nothing that the per-row check does not.
MIN_SHIFT_ROWS = 12
MAX_LEVELS = 200  # of one categorical covariate
MAX_VIEWS = 100
MAX_LINE_BYTES = 64 << 20
MAX_SKIPPED_LINES = 10_000
MAX_MANIFEST_BYTES = 1 << 20
MAX_TRANSFER_BYTES = 1 << 30  # of a table that is sent to a Dask worker
MAX_DECOMPRESSED_BYTES = 1 << 30  # of a file that cannot be streamed
# A gzip file is streamed, so only its compression ratio is limited. Real tables have 2 to 100.
MAX_COMPRESSION_RATIO = 300
RATIO_CHECK_MIN_BYTES = 128 << 20


def check_count(source: object, count: int, limit: int, plural_noun: str) -> None:
    """Raise a MocatError that names `source` if `count` exceeds `limit`."""
    if count > limit:
        raise MocatError(f"{source}: there are more {plural_noun} than the limit of {limit:,}.")


def check_shape(source: object, sample_count: int, feature_count: int) -> None:
    """Raise MocatError if a matrix of this shape is too large to allocate."""
    check_count(source, sample_count, MAX_SAMPLES, "samples")
    check_count(source, feature_count, MAX_FEATURES, "features")
    check_count(source, sample_count * feature_count, MAX_VALUES, "values (samples × features)")
