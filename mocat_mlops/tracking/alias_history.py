"""The history of the `prod` alias, stored in the registered model's tags."""

import getpass
import json
import time
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime

from mocat_mlops.stored_format import decode_record, encode_record

# MLflow's UI hides tags with this prefix. Older stores also have history tags without it.
HIDDEN_TAG_PREFIX = "mlflow.mocat."
HISTORY_TAG_PREFIX = "move."


def get_user_name() -> str:
    with suppress(KeyError, OSError):  # A container's user may have no name.
        return getpass.getuser()
    return "unknown"


@dataclass(frozen=True)
class AliasChange:
    """One change of the `prod` alias from one version number to another."""

    action: str  # "first", "promote", "force" or "rollback"
    old_version: int | None
    new_version: int
    reason: str
    rule_results: Mapping[str, str] = field(default_factory=dict)  # the result of each policy rule
    user_name: str = field(default_factory=get_user_name)
    timestamp: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))

    def to_tag(self, previous_change_count: int) -> tuple[str, str]:
        """Return the key and value of the tag that stores this change.

        The key's sequence number, `previous_change_count + 1`, orders the changes even if the
        clients' clocks disagree. Its timestamp keeps concurrent changes from sharing a key.
        """
        sequence_number = previous_change_count + 1
        key = f"{HIDDEN_TAG_PREFIX}{HISTORY_TAG_PREFIX}{sequence_number:05}.{time.time_ns():x}"
        return key, json.dumps(encode_record(self), ensure_ascii=False)


def read_alias_changes(tags: Mapping[str, str]) -> list[AliasChange]:
    """Return the alias changes stored in a registered model's `tags`, oldest first."""
    unprefixed_tags = {key.removeprefix(HIDDEN_TAG_PREFIX): value for key, value in tags.items()}
    changes = []
    for key in sorted(unprefixed_tags):
        with suppress(TypeError, ValueError):  # Tags are user-editable, so skip malformed ones.
            if key.startswith(HISTORY_TAG_PREFIX):
                changes.append(decode_record(AliasChange, json.loads(unprefixed_tags[key])))
    return changes


def find_rollback_target(
    changes: Sequence[AliasChange], eligible_versions: Container[int]
) -> int | None:
    """Return the member of `eligible_versions` that was most recently `prod`, or None.

    `changes` is replayed on a stack, which a rollback pops. A change made directly in MLflow is
    counted too, as it appears as the `old_version` of the next recorded change.
    """
    version_stack: list[int] = []
    for change in changes:
        if change.old_version is not None and version_stack[-1:] != [change.old_version]:
            version_stack.append(change.old_version)
        while (
            change.action == "rollback"
            and change.new_version in version_stack[:-1]
            and version_stack[-1] != change.new_version
        ):
            version_stack.pop()
        if version_stack[-1:] != [change.new_version]:
            version_stack.append(change.new_version)
    return next((number for number in reversed(version_stack) if number in eligible_versions), None)
