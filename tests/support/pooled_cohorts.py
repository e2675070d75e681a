"""Generated cohort directories that differ as collaborators' files do."""

from pathlib import Path

import numpy as np
import pandas as pd

GENES = [f"GENE{index}" for index in range(120)]
SURVIVAL_MANIFEST = """\
labels:
  file: clinical.csv
  time: os_days
  event: {column: vital_status, value: deceased}
views:
  expression: {file: expression.tsv.gz}
  clinical: {file: clinical.csv, columns: [age, stage, grade], categorical: [debulking]}
"""


def generate_tables(prefix, patient_count=30, seed=0):
    """Return clinical data, and log expression whose first ten genes raise the hazard."""
    generator = np.random.default_rng(seed)
    samples = pd.Index([f"{prefix}{number:03}" for number in range(patient_count)], name="sample")
    risk = generator.normal(size=patient_count)
    values = generator.normal(np.linspace(5, 11, len(GENES)), 1, (patient_count, len(GENES)))
    values[:, :10] += risk[:, None]
    event_days = generator.exponential(1200 * np.exp(-1.5 * risk))
    censored_days = generator.uniform(1000, 4000, patient_count)
    clinical = {
        "os_days": np.minimum(event_days, censored_days).round() + 1,
        "vital_status": np.where(event_days < censored_days, "deceased", "living"),
        "response": np.where(risk > 0, "resistant", "sensitive"),
        "age": generator.integers(40, 85, patient_count),
        "stage": generator.integers(2, 5, patient_count),
        "grade": generator.integers(1, 4, patient_count),
        "debulking": generator.choice(["optimal", "suboptimal"], patient_count),
    }
    return pd.DataFrame(clinical, samples), pd.DataFrame(values.round(4), samples, GENES)


def write_cohort(directory, clinical, expression, manifest=SURVIVAL_MANIFEST):
    Path(directory).mkdir(parents=True)
    clinical.to_csv(Path(directory, "clinical.csv"))
    expression.T.rename_axis("gene").to_csv(Path(directory, "expression.tsv.gz"), sep="\t")
    Path(directory, "cohort.yaml").write_text(manifest)
