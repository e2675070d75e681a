"""The `models package` job: a directory with which a partner scores, without this package."""

import logging
from pathlib import Path

from mocat_mlops.bundle.session import Bundle
from mocat_mlops.errors import MocatError
from mocat_mlops.export import scoring_archive
from mocat_mlops.files import write_files
from mocat_mlops.reports.package_card import render_package_card
from mocat_mlops.scoring.writers import encode_input_template

log = logging.getLogger(__name__)

ARCHIVE_NAME = "score.pyz"
CARD_NAME = "README.md"
TEMPLATE_NAME = "input_template.csv"
REQUIREMENTS_NAME = "requirements.txt"
FILE_NAMES = (
    ARCHIVE_NAME,
    scoring_archive.BUNDLE_NAME,
    CARD_NAME,
    TEMPLATE_NAME,
    REQUIREMENTS_NAME,
)


def write_package(bundle_path: Path, label: str, output_directory: Path) -> None:
    """Write the package of the model `label`, and warn if it holds patients' values."""
    bundle = Bundle(bundle_path)
    info = bundle.info
    _check_output_directory(output_directory)
    card = render_package_card(
        info, label, bundle.read_feature_ranges(), scoring_archive.PYTHON_VERSION
    )
    # The archive is written first, because it marks the directory as replaceable.
    content_by_name = {
        ARCHIVE_NAME: scoring_archive.build_scoring_archive(bundle_path, label),
        scoring_archive.BUNDLE_NAME: bundle_path.read_bytes(),
        CARD_NAME: card.encode(),
        TEMPLATE_NAME: encode_input_template(info.schema.columns),
        REQUIREMENTS_NAME: scoring_archive.format_requirements().encode(),
    }
    write_files(content_by_name, output_directory)
    if info.holds_patients:
        log.warning(
            "%s holds its training patients' values, without ids, and so does %s. Send it only to"
            " those who may have the cohort. For anyone else, package a model without the tag"
            " holds_patients, such as the same training's NAME-linear.",
            label,
            output_directory / scoring_archive.BUNDLE_NAME,
        )


def _check_output_directory(output_directory: Path) -> None:
    """Raise MocatError if the package would overwrite anything but an earlier package."""
    if output_directory.exists() and not output_directory.is_dir():
        raise MocatError(f"{output_directory} is not a directory. Choose another name.")
    existing_names = [name for name in FILE_NAMES if (output_directory / name).exists()]
    if existing_names and ARCHIVE_NAME not in existing_names:
        raise MocatError(
            f"{output_directory / existing_names[0]} exists, and is not part of an earlier package."
            " Choose another directory."
        )
