"""`score.pyz`, a zip application of this package's scoring modules, and what it requires."""

import io
import json
import py_compile
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

import onnxruntime

from mocat_mlops.files import compute_file_sha256

PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
BUNDLE_NAME = "model.onnx"
PACKAGE_ROOT = Path(__file__).parents[1]
LAUNCHER_PATH = PACKAGE_ROOT / "cli/package_launcher.py"
# Relative to `PACKAGE_ROOT`.
MODULE_PATTERNS = (
    "*.py",
    "bundle/*.py",
    "cli/__init__.py",
    "cli/common.py",
    "cli/packaged_score.py",
    "cli/score.py",
    "data/**/*.py",
    "drift/*.py",
    "jobs/__init__.py",
    "jobs/score.py",
    "outcomes/**/*.py",
    "parallel/*.py",
    "scoring/*.py",
    "settings/*.py",
)
MODULE_BY_DISTRIBUTION = {
    "click": "click",
    "joblib": "joblib",
    "numpy": "numpy",
    "onnxruntime": "onnxruntime",
    "pyarrow": "pyarrow",
    "pydantic": "pydantic",
    "python-calamine": "python_calamine",
    "pyyaml": "yaml",
    "threadpoolctl": "threadpoolctl",
}


def format_requirements() -> str:
    """Return requirements.txt, which pins each library to the version that is installed here."""
    lines = [f"# For Python {PYTHON_VERSION}."]
    for distribution in MODULE_BY_DISTRIBUTION:
        # onnxruntime-gpu provides the same module under another distribution name.
        pinned = onnxruntime.__version__ if distribution == "onnxruntime" else version(distribution)
        lines.append(f"{distribution}=={pinned}")
    return "\n".join([*lines, ""])


def build_scoring_archive(bundle_path: Path, label: str) -> bytes:
    """Return the archive that scores with a copy of `bundle_path`, and reports it as `label`."""
    config = {
        "python": PYTHON_VERSION,
        "modules": list(MODULE_BY_DISTRIBUTION.values()),
        "bundle": BUNDLE_NAME,
        "label": label,
        "sha256": compute_file_sha256(bundle_path),
    }
    entries = {
        "__main__.py": LAUNCHER_PATH.read_bytes(),
        "package.json": json.dumps(config).encode(),
        **dict(_iter_module_entries()),
    }
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in entries.items():
            # A `ZipInfo` has a constant date, so one version always gives the same archive.
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def _iter_module_entries() -> Iterator[tuple[str, bytes]]:
    """Yield each module's source and bytecode by archive name, as zipimport caches no bytecode."""
    paths = {path for pattern in MODULE_PATTERNS for path in PACKAGE_ROOT.glob(pattern)}
    with tempfile.TemporaryDirectory() as temporary_directory:
        bytecode_path = Path(temporary_directory, "module.pyc")
        for path in sorted(paths):
            name = path.relative_to(PACKAGE_ROOT.parent).as_posix()
            py_compile.compile(
                str(path),
                str(bytecode_path),
                name,
                doraise=True,
                optimize=0,
                invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH,
            )
            yield name, path.read_bytes()
            yield f"{name}c", bytecode_path.read_bytes()
