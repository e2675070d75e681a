"""The catalogue of benchmark cohorts, which are loaded by name and cached locally."""

import json
import logging
import zipfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mocat_mlops.data.catalogue.downloads import (
    PACKAGE_DIRECTORY,
    GitHubSource,
    SurvivalSource,
    Wheel,
    WheelSource,
)
from mocat_mlops.data.catalogue.synthetic import generate_cohort
from mocat_mlops.data.core.cohort import Cohort
from mocat_mlops.data.core.schema import Coding, Schema
from mocat_mlops.data.split import create_holdout_split
from mocat_mlops.errors import MocatError, format_suggestion
from mocat_mlops.files import get_cache_directory, write_atomically
from mocat_mlops.outcomes.base import Outcome
from mocat_mlops.settings import defaults
from mocat_mlops.stored_format import decode_record, encode_record

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CatalogueEntry:
    """A catalogue cohort's description, licence terms and source."""

    description: str
    licence: str
    source: WheelSource | SurvivalSource | GitHubSource | None  # None for generated data


def _map_codes_to_classes(*classes: str) -> dict[str, str]:
    return {str(code): name for code, name in enumerate(classes)}


_LGG_KIPAN_WHEEL = Wheel(
    "1.2.2", "20c3a0f15dd9bf052e826fb8d280467e38742cdec3cbb8b6ae11b85b1a48220e"
)
_BRCA_WHEEL = Wheel("1.0.9", "2720106c01477ed4f9e935b9ea4a56690086a4623dc727769e0d6530d7761925")
_MOGONET = ("txWang/MOGONET", "32d9066b7fe289b3f7cdb496a5668834079c274c")
_MOCAT = ("Yaolab-fantastic/MOCAT", "08aac88e936b2721f042b1e17ab135834df50c7d")
_PAM50 = _map_codes_to_classes("Normal", "Basal", "Her2", "LumA", "LumB")
_KIPAN = WheelSource(
    _LGG_KIPAN_WHEEL, "kipan", "target.csv", "target", _map_codes_to_classes("KIRC", "KIRP", "KICH")
)
_BRCA = WheelSource(_BRCA_WHEEL, "brca", "pam50.csv", "pam50", _PAM50)

CATALOGUE = {
    # The wheel's own target for this cohort is vital status, not grade.
    "LGG": CatalogueEntry(
        "510 lower-grade gliomas: grade G2 or G3",
        "CC BY-NC-ND; grades from Liu et al. 2018, doi:10.1016/j.cell.2018.02.052",
        WheelSource(_LGG_KIPAN_WHEEL, "lgg", PACKAGE_DIRECTORY / "lgg_grade.csv", "grade", {}),
    ),
    "KIPAN": CatalogueEntry(
        "658 kidney cancers: KICH, KIRC or KIRP",
        "CC BY-NC-ND",
        _KIPAN,
    ),
    "BRCA": CatalogueEntry(
        "769 breast cancers: five PAM50 subtypes",
        "MIT",
        _BRCA,
    ),
    "KIPAN-survival": CatalogueEntry(
        "652 kidney cancers: overall survival in days, with age, sex, stage and type",
        "CC BY-NC-ND",
        SurvivalSource(_KIPAN, "years_to_birth", includes_tumour_type=True),
    ),
    "BRCA-survival": CatalogueEntry(
        "767 breast cancers: overall survival in days, with age, sex and stage",
        "MIT",
        SurvivalSource(_BRCA, "age_at_index"),
    ),
    "ROSMAP": CatalogueEntry(
        "351 brains: Alzheimer's disease (AD) or control (NC)",
        "MIT",
        GitHubSource(*_MOGONET, "ROSMAP", _map_codes_to_classes("NC", "AD")),
    ),
    "paper-BRCA": CatalogueEntry(
        "875 breast cancers, with the MOCAT paper's features",
        "MIT",
        GitHubSource(*_MOGONET, "BRCA", _PAM50),
    ),
    "paper-LGG": CatalogueEntry(
        "510 lower-grade gliomas, with the MOCAT paper's features",
        "no licence granted",
        GitHubSource(*_MOCAT, "LGG", _map_codes_to_classes("G2", "G3")),
    ),
    "paper-KIPAN": CatalogueEntry(
        "658 kidney cancers, with the MOCAT paper's features",
        "no licence granted",
        GitHubSource(*_MOCAT, "KIPAN", _map_codes_to_classes("KICH", "KIRC", "KIRP")),
    ),
    "demo": CatalogueEntry(
        "200 synthetic patients with planted markers: case or control", "MIT", None
    ),
}


def is_cached(name: str) -> bool:
    return _get_cache_path(name).exists()


def load(name: str) -> Cohort:
    """Load a catalogue cohort, downloading and caching it on first use.

    Parameters
    ----------
    name : str
        The cohort's name as `mocat data list` prints it, such as "LGG" or "BRCA-survival".
        "demo" is synthetic, and needs no download.

    Returns
    -------
    Cohort
        The cohort, with `values` of shape (n_samples, n_features) and `labels` of shape
        (n_samples,). It carries the published train/test split if there is one, and otherwise a
        fixed default split.

    Raises
    ------
    MocatError
        If `name` is not in the catalogue, or a download fails or has the wrong hash.

    Notes
    -----
    The environment variable `MOCAT_CACHE_DIR` sets the cache directory.

    Examples
    --------
    >>> from mocat_mlops.data import catalogue
    >>> cohort = catalogue.load("demo")
    >>> cohort.values.shape
    (200, 240)
    >>> cohort.schema.sizes
    [80, 40, 120]
    """
    if name not in CATALOGUE:
        raise MocatError(f"Unknown dataset '{name}'. {format_suggestion(name, CATALOGUE)}")
    source = CATALOGUE[name].source
    if source is None:
        cohort = replace(generate_cohort(name), synthetic=True)
    else:
        try:
            cohort = _read_cache(name)
        except FileNotFoundError, EOFError, ValueError, zipfile.BadZipFile:
            log.info(
                "Fetching %s, once, into %s (%s).",
                name,
                get_cache_directory(),
                source.describe_origin(),
            )
            _write_cache(name, source.load_cohort(name))
            cohort = _read_cache(name)
    if cohort.predefined_split is not None:
        return cohort
    split = create_holdout_split(cohort, defaults.HOLDOUT_FRACTION, defaults.SEED)
    return replace(cohort, predefined_split=split.to_assignments(cohort))


def _get_cache_path(name: str) -> Path:
    return get_cache_directory() / f"{name}.v2.npz"


def _write_cache(name: str, cohort: Cohort) -> None:
    """Write `cohort` as an .npz file: its values, its labels, and its metadata as JSON."""
    codings = {view: encode_record(coding) for view, coding in cohort.schema.codings.items()}
    metadata = [
        cohort.schema.views,
        cohort.samples,
        cohort.predefined_split,
        codings,
        cohort.outcome.to_metadata(),
    ]
    with write_atomically(_get_cache_path(name)) as temporary_path:
        encoded_metadata = np.bytes_(json.dumps(metadata).encode())
        np.savez(temporary_path, names=encoded_metadata, values=cohort.values, labels=cohort.labels)


def _read_cache(name: str) -> Cohort:
    with np.load(_get_cache_path(name)) as archive:
        views, samples, split, codings, outcome_metadata = json.loads(archive["names"].item())
        values = archive["values"]
        labels = archive["labels"]
    schema = Schema(
        views, {view: decode_record(Coding, coding) for view, coding in codings.items()}
    )
    outcome = Outcome.from_metadata(outcome_metadata)
    return Cohort(name, schema, samples, values, labels, np.array(samples), outcome, split)
