"""Write snfpy.json. Run this script in its directory, with snfpy installed."""

import json
from pathlib import Path

import numpy as np
import snf

# snfpy passes an option that scikit-learn has since renamed.
snf.compute.check_array = lambda array, **_: array.copy()

rng = np.random.RandomState(0)
points = rng.normal(size=(3, 16, 4)) + np.arange(16)[:, None] % 2
views = np.exp(-np.square(points[:, None] - points[:, :, None]).sum(3) / 6).round(4)
reference = {"views": views.tolist(), "k": 5, "fused": snf.snf(*views, K=5).round(8).tolist()}
Path("snfpy.json").write_text(json.dumps(reference) + "\n")
