"""Finding the clinical model that was registered by the same training as another model."""

from mocat_mlops.bundle.metadata import BundleInfo
from mocat_mlops.tracking.location import StoreLocation
from mocat_mlops.tracking.model_uri import RegisteredVersion
from mocat_mlops.tracking.pending_version import TRAINING_RUN_TAG
from mocat_mlops.tracking.sqlite_reader import open_registry_reader

# The provenance key of the clinical model's run ID. An adapted model inherits it.
CLINICAL_RUN_KEY = "clinical_run_id"


def find_clinical_version(info: BundleInfo) -> RegisteredVersion | None:
    """Return the clinical model of the training of `info`, or None if this store lacks it.

    The search is by run ID, so neither an alias nor the name of an imported version affects it.
    """
    run_id = info.provenance.get(CLINICAL_RUN_KEY)
    if not (run_id and StoreLocation.from_environment().registry_location.exists()):
        return None
    with open_registry_reader() as registry:
        tags_by_version = registry.list_versions()
    matches = (
        version for version, tags in tags_by_version.items() if tags.get(TRAINING_RUN_TAG) == run_id
    )
    return next(matches, None)
