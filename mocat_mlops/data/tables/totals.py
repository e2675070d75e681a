"""Recognize the summary rows and columns that spreadsheets and read counters add to a table."""

import re

_TOTAL = (
    r"((grand|sub|overall|row|col(umn)?)[ _.-]?)?(total|sum|mean|average|avg)s?"
    r"([ _.]?(counts?|reads|records)| of .+| ?\((n ?= ?\d+|all)\))?|summe|gesamt|mittelwert"
)
# Includes the counts of unassigned reads that HTSeq and STAR list among the genes.
TOTAL_FEATURE = re.compile(
    rf"_*({_TOTAL}):?|__(no_feature|ambiguous|too_low_aQual|not_aligned|alignment_not_unique)"
    r"|__total\w*|N_(unmapped|multimapping|noFeature|ambiguous)",
    re.IGNORECASE,
)
_TOTAL_SAMPLE = re.compile(
    rf"_*({_TOTAL}|(?-i:All)|median|minimum|maximum|variance|st(d|andard)?[ _.]*dev(iation)?)[:.]?",
    re.IGNORECASE,
)
# By itself, any of these could be a patient's name or initials.
_SHORT_STATISTIC = re.compile(r"min|max|sd|std|sem?|var|cv|n|count", re.IGNORECASE)


def is_total_sample(name: str, follows_total: bool) -> bool:
    """Return whether `name` is a summary statistic. Short names count only if `follows_total`."""
    return bool(
        _TOTAL_SAMPLE.fullmatch(name) or (follows_total and _SHORT_STATISTIC.fullmatch(name))
    )
