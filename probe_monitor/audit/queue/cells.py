"""Keeping text as text in a spreadsheet, and recognising ids that a spreadsheet has rewritten."""

import hashlib
import math
import re

from probe_monitor.episodes.review import concern_digest
from probe_monitor.files.tables import parse_number

_BEFORE_FORMULA = r"(?:^(?='*[\t\r]|['\s]*[=+\-@])|(?<=[;\t\r\n])(?='*[ \"]*(?:[=@]|[+\-]\S)))"
"""The start of a cell, or a place where one would start if the file were opened with another separator."""
_GUARD = re.compile(_BEFORE_FORMULA)
_GUARDED = re.compile(_BEFORE_FORMULA + "'")
_MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_DATE = re.compile(rf"(?=.*\d)(?:[\d\s/.:,+\-TZ]|[ap]m|(?:{_MONTHS})[a-z]{{0,6}}){{1,40}}", re.IGNORECASE)
_SHOWN_DATE = re.compile(r"(?=.*\d)\w{1,4}(?:[\s/.:,\-]+\w{1,9}){1,7}\.?|\d{5}|\d+\.\d+")


def guard(text: str) -> str:
    """Put an apostrophe before whatever a spreadsheet would run as a formula."""
    return _GUARD.sub("'", text)


def unguard(cell: str) -> str:
    return _GUARDED.sub("", cell)


def row_key(episode_id: str) -> str:
    """A name for an episode that no spreadsheet takes for a number or a date."""
    return "key_" + hashlib.sha256(episode_id.encode()).hexdigest()[:12]


def concern_key(concern: str) -> str:
    """A name for a concern that survives a spreadsheet, whatever that does to its text."""
    return f"concern_{concern_digest(concern) or 'default'}"


def as_number(cell: str) -> float | None:
    for decimal in (".", ","):
        try:
            return parse_number(cell, decimal)
        except ValueError:
            continue
    return None


def could_be_rewritten(episode_id: str, cell: str) -> bool:
    """Whether a spreadsheet could have made `cell` of an id, like `7` of `007` and `2-Jan` of `1-2`."""
    if episode_id.casefold() in ("true", "false"):
        return cell.casefold() == episode_id.casefold()
    before, after = as_number(episode_id), as_number(cell)
    if before is None:
        return bool(_DATE.fullmatch(episode_id) and _SHOWN_DATE.fullmatch(cell))
    if after is None:
        return "." in episode_id and bool(_SHOWN_DATE.fullmatch(cell))
    return math.isclose(before, after, rel_tol=1e-2 if "e" in cell.lower() else 1e-14)
