"""The task of a registered name, which every version of that name must share."""

import hashlib
import json
from collections.abc import Sequence
from typing import NamedTuple

from mocat_mlops.bundle.metadata import BundleInfo
from mocat_mlops.outcomes.base import Outcome
from mocat_mlops.outcomes.classification.outcome import DEFAULT_LABEL_COLUMN

# A tag of a registered model.
OUTCOME_COLUMN_TAG = "outcome_column"


class TaskSignature(NamedTuple):
    """The model kind, outcome and views that all the versions of a registered name must share."""

    kind: str
    outcome: Outcome
    views: Sequence[str]

    @classmethod
    def from_metadata(cls, info: BundleInfo) -> TaskSignature:
        return cls(info.kind, info.outcome, list(info.views))

    def to_tags(self) -> dict[str, str]:
        """Return the tags that identify this task on a registered model."""
        # The versions of a panel may select different views.
        views = [] if self.kind == "panel" else self.views
        # An earlier release registered `NAME-linear` with the kind "weighted", as the same task.
        task_kind = "weighted" if self.kind == "linear" else self.kind
        digest = hashlib.sha256(
            json.dumps([task_kind, self.outcome.get_task_key(), sorted(views)]).encode()
        )
        description = f"{self.kind}; {self.outcome}"
        if views:
            description += f"; views {', '.join(views)}"
        task_tags = {"task_id": digest.hexdigest()[:16], "task": description[:1000]}
        # The digest cannot distinguish two label columns with the same classes, such as yes and no.
        label_column = self.outcome.label_columns[0].casefold()
        if label_column != DEFAULT_LABEL_COLUMN:
            task_tags[OUTCOME_COLUMN_TAG] = label_column[:1000]
        return task_tags
