"""The `__main__.py` of `score.pyz`. It uses only syntax that Python 3.6 can parse."""

import json
import sys
import zipfile
from importlib.util import find_spec
from pathlib import Path

CONFIG_FILE = "package.json"


def main() -> None:
    """Exit with a message if the interpreter or its libraries do not fit. Otherwise, score."""
    archive_path = Path(__file__).parent
    with zipfile.ZipFile(archive_path) as archive:
        config = json.loads(archive.read(CONFIG_FILE))
    required_version = config["python"]
    actual_version = f"{sys.version_info.major}.{sys.version_info.minor}"
    if actual_version != required_version:
        sys.exit(
            f"Error: {archive_path.name} needs Python {required_version}, and this is Python"
            f" {actual_version}. Follow 'How to score' in README.md."
        )
    missing_modules = [module for module in config["modules"] if not find_spec(module)]
    if missing_modules:
        sys.exit(
            f"Error: {archive_path.name} cannot import {', '.join(missing_modules)}. Run:"
            f" {sys.executable} -m pip install -r {archive_path.with_name('requirements.txt')}"
        )

    from mocat_mlops.cli import packaged_score

    bundle_path = archive_path.resolve().with_name(config["bundle"])
    packaged_score.main(bundle_path, config["label"], config["sha256"])


if __name__ == "__main__":
    main()
