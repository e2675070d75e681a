"""List the part files of a Parquet dataset directory, as Spark, Dask and pyarrow write it."""

import re
from pathlib import Path
from urllib.parse import unquote

PART_NAME = re.compile(r"(part|data|chunk)[-._]?\d.*|[-0-9a-f]{32,}.*|\d+\.parquet")
HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def list_parquet_parts(directory: Path) -> list[Path]:
    """Return the Parquet files of `directory` and its partitions, with part 2 before part 10."""
    parts = [path for path in directory.glob("[!._]*.parquet") if path.is_file()]
    parts += [part for partition in directory.glob("*=*") for part in list_parquet_parts(partition)]
    return sorted(
        parts, key=lambda path: re.sub(r"\d+", lambda match: match[0].zfill(12), str(path))
    )


def is_parquet_dataset(path: Path) -> bool:
    """Return whether `path` holds the parts of one table, and not one Parquet file per view."""
    parts = list_parquet_parts(path)
    return bool(parts) and (
        path.suffix == ".parquet"
        or all(part.parent != path or PART_NAME.fullmatch(part.name) for part in parts)
    )


def parse_partition_values(part: Path, directory: Path) -> dict[str, str]:
    """Return the column values that are encoded in the directory names of `part`, as in site=A."""
    pairs = (name.split("=", 1) for name in part.parent.relative_to(directory).parts)
    return {unquote(name): "" if value == HIVE_NULL else unquote(value) for name, value in pairs}
