"""Conversion of text labels from one outcome to another with shared components."""

from collections.abc import Iterable

from mocat_mlops.outcomes.base import LABEL_SEPARATOR, Outcome


def convert_labels(
    labels: Iterable[str], source_outcome: Outcome, target_outcome: Outcome
) -> list[str]:
    """Return `labels` of `source_outcome` with the cells of `target_outcome`, in its order.

    A cell that `source_outcome` lacks is empty, and a label with only empty cells is "". A
    survival label has an entry cell if `source_outcome` has one, whatever `target_outcome` has.
    """
    indices_by_key = {}
    cell_count = 0
    for component in source_outcome.components:
        stop = cell_count + len(component.outcome.label_columns)
        indices_by_key[get_outcome_key(component.outcome)] = range(cell_count, stop)
        cell_count = stop
    source_indices: list[int | None] = []
    for component in target_outcome.components:
        missing_indices = [None] * len(component.outcome.label_columns)
        source_indices += indices_by_key.get(get_outcome_key(component.outcome), missing_indices)
    converted_labels = []
    for label in labels:
        source_cells = label.split(LABEL_SEPARATOR, cell_count - 1) if label else [""] * cell_count
        cells = ["" if index is None else source_cells[index] for index in source_indices]
        converted_labels.append(LABEL_SEPARATOR.join(cells) if any(cells) else "")
    return converted_labels


def get_outcome_key(outcome: Outcome) -> tuple[str, str]:
    """Return the key on which the components of two outcomes are matched.

    If a cohort can have several outcomes of a kind, they are matched by column name.
    """
    name = outcome.label_columns[0].casefold() if outcome.allows_multiple else ""
    return outcome.kind, name
