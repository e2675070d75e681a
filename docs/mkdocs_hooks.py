"""MkDocs hooks that render GitHub-flavoured Markdown as GitHub does."""

import re


def on_page_content(html: str, **_context: object) -> str:
    """Unescape pipes in table cells: Python-Markdown keeps the backslash inside a code span."""
    return re.sub(r"(?s)<td>.*?</td>", lambda cell: cell[0].replace("\\|", "|"), html)
