"""The imports that must finish before the `train` job starts its first fits."""

import subprocess
import sys

import pytest

SCRIPT = """
import sys
from mocat_mlops import train
from mocat_mlops.training.trainer import Trainer

def report_imports(*_):
    print("pandas" in sys.modules, "mlflow" in sys.modules)
    sys.exit()

Trainer.submit_unsearched_models = report_imports
train("demo")
"""


@pytest.mark.slow
def test_pandas_is_imported_before_the_first_fit_and_mlflow_is_not():
    """scikit-learn's input validation fails while another thread is importing pandas."""
    process = subprocess.run(
        [sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True
    )
    assert process.stdout.split() == ["True", "False"]
