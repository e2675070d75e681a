"""Generation of synthetic cohorts with known marker features."""

from collections.abc import Mapping

import numpy as np

from mocat_mlops.data.assembly import assemble_cohort
from mocat_mlops.data.core.cohort import Cohort, View
from mocat_mlops.data.core.sample_matrix import SampleMatrix


def generate_cohort(
    name: str = "demo",
    *,
    patient_count: int = 200,
    sizes: Mapping[str, int] | None = None,
    classes: tuple[str, ...] = ("case", "control"),
    marker_count: int = 6,
    effect: float = 0.7,
    seed: int = 0,
) -> Cohort:
    """Generate a classification cohort whose views have the feature counts in `sizes`.

    The first `markers` features of each view are shifted by `effect` standard deviations, each in
    one class. The others are noise.
    """
    random_state = np.random.RandomState(seed)
    samples = [f"synthetic-{index:05}" for index in range(patient_count)]
    class_indices = random_state.permutation(patient_count) % len(classes)
    # Factors shared between views correlate the features, as batch or tissue effects do.
    factors = random_state.normal(size=(patient_count, 4))
    views = {}
    for view, size in (sizes or {"meth": 80, "mirna": 40, "rna": 120}).items():
        noise = random_state.normal(size=(patient_count, size))
        loadings = random_state.normal(0, 0.3, (4, size))
        values = noise + factors @ loadings
        marker_classes = np.arange(min(marker_count, size)) % len(classes)
        values[:, :marker_count] += effect * (class_indices[:, None] == marker_classes)
        values = values * random_state.uniform(0.5, 2, size) + random_state.uniform(2, 10, size)
        features = [
            f"{view}_{'marker' if index < marker_count else 'noise'}{index}"
            for index in range(size)
        ]
        views[view] = View(features, SampleMatrix(samples, values.astype(np.float32)))
    labels = {sample: classes[index] for sample, index in zip(samples, class_indices, strict=True)}
    return assemble_cohort(name, views, labels)
