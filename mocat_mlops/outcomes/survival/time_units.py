"""The units of a survival time."""

import re

DAYS_PER_UNIT = {"days": 1.0, "weeks": 7.0, "months": 365.25 / 12, "years": 365.25}


def infer_time_unit(column_name: str) -> str:
    """Return the unit that `column_name` states, such as "months" for OS_MONTHS, or "".

    Only plurals count, because a name such as `5_year_survival` states a horizon.
    """
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column_name).casefold())
    units = DAYS_PER_UNIT.keys() & words
    return units.pop() if len(units) == 1 else ""
