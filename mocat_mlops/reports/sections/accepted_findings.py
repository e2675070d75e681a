"""The findings of the data checks that the user accepted, for reports and model cards."""

from collections.abc import Sequence

from mocat_mlops.reports.document.formatting import join_words

LEAK_PREFIX = "leak:"


def format_accepted_findings(finding_names: Sequence[str]) -> list[str]:
    """Return a sentence on the leaks in `finding_names` and one on the others, where it has any."""
    leaks = [
        name.removeprefix(LEAK_PREFIX) for name in finding_names if name.startswith(LEAK_PREFIX)
    ]
    other_findings = [name for name in finding_names if not name.startswith(LEAK_PREFIX)]
    sentences = []
    if leaks:
        names = join_words(leaks, len(leaks))
        sentences.append(
            f"A possible leak of the outcome was accepted in {names}, so the metrics hold only if"
            " that information is known before the outcome is."
        )
    if other_findings:
        names = join_words(other_findings, len(other_findings))
        sentences.append(f"These findings of the data checks were accepted: {names}.")
    return sentences
