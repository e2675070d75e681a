"""Validation of the class names of a new model."""

import re
from collections.abc import Collection, Iterable

from mocat_mlops.errors import MocatError, format_list
from mocat_mlops.text import quote_yaml_scalar

# Usually these mean that the class is not known, but a study may want them as a class.
PLACEHOLDER_PATTERN = re.compile(
    r"\W*(unk|unknown|missing|undetermined|unspecified|pending|tbd|no[ _]data|null|nan|n\W?[ad]"
    r"|not[ _.]?(reported|available|applicable|evaluated|evaluable|assessed|assessable"
    r"|known|done|determined|specified|recorded|collected|provided))\W*"
    r"|\?+|\.|'?--|\\N|-99+|#(NV|\w+[!?]|DIV/0!)",
    re.IGNORECASE,
)


def check_class_names(
    labels: Iterable[str],
    source: object,
    manifest_location: str | None,
    is_listed: bool,
    ambiguous: Collection[str] = (),
) -> None:
    """Raise MocatError if a label contains "|", or might mean that the class is missing.

    Placeholders and `ambiguous` labels are accepted if `is_listed`, which means that the user
    declared the classes. `source` names the labels in errors, and `manifest_location` is the phrase
    that says where to add a manifest line, or None if there is no manifest.
    """
    names = sorted(set(labels))
    invalid_names = [name for name in names if "|" in name]
    if invalid_names:
        renamed = ", ".join(
            f"{quote_yaml_scalar(name.replace('|', '/'))}: {quote_yaml_scalar(name)}"
            for name in names
        )
        hint = ""
        if manifest_location and not is_listed:
            hint = f": {manifest_location.lower()} add `classes: {{{renamed}}}`"
        raise MocatError(
            f"{source}: the class '{invalid_names[0]}' has a |, which separates the classes in"
            f" `prediction_set`. Rename it{hint}."
        )
    # If "+" is a class, "-" is a negative result and not a placeholder.
    suspect_names = [
        name
        for name in names
        if name in ambiguous
        or PLACEHOLDER_PATTERN.fullmatch(name)
        or (name == "-" and "+" not in names)
    ]
    if suspect_names and not is_listed:
        advice = "Replace it by None to leave those samples out, or rename it to keep them."
        if manifest_location:
            missing_list = ", ".join(map(quote_yaml_scalar, suspect_names))
            advice = (
                f"{manifest_location} add `missing: [{missing_list}]` to leave those"
                f" samples out, or `classes: [{', '.join(map(quote_yaml_scalar, names))}]` to keep"
                " them."
            )
        raise MocatError(
            f"{source}: the label {format_list(map(repr, suspect_names))} could be a class,"
            f" or mean that the class is missing. {advice}"
        )
