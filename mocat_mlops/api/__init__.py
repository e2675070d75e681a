"""The Python API: training, evaluating, adapting and scoring registered models with DataFrames.

Each module imports its job inside the function that runs it, so `Model` needs no torch or MLflow.
"""

from mocat_mlops.api.adaptation import Adaptation, adapt
from mocat_mlops.api.evaluation import Evaluation, evaluate
from mocat_mlops.api.scoring import Model
from mocat_mlops.api.training import Training, train

__all__ = ["Adaptation", "Evaluation", "Model", "Training", "adapt", "evaluate", "train"]
