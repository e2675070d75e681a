"""The sentence for each stored value of `OmicsVerdict`. Model cards need it without SciPy."""

from collections.abc import Mapping

from mocat_mlops.reports.document.formatting import capitalise_first, join_words

CLAUSE_BY_VERDICT = {
    "adds": "the omics add to the clinical variables",
    "harms": "the clinical variables do better without the omics",
    "inconclusive": "these patients do not show that the omics add to the clinical variables",
}


def format_omics_verdict(verdict: str, component_suffix: str) -> str:
    return format_omics_verdicts({component_suffix: verdict})


def format_omics_verdicts(verdict_by_suffix: Mapping[str, str]) -> str:
    """Return one sentence on all of the outcome's components, which are keyed by their suffix."""
    clauses = []
    for verdict, clause in CLAUSE_BY_VERDICT.items():
        names = [suffix[1:] for suffix, value in verdict_by_suffix.items() if value == verdict]
        if names:
            clauses.append(f"for {join_words(names)}, {clause}" if any(names) else clause)
    return f"{capitalise_first('; '.join(clauses))}."
