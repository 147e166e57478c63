"""Labels as people write them, read as incident or not."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

from probe_monitor.errors import ProbeMonitorError
from probe_monitor.files.tables import column_name

_INCIDENT = {"1", "true", "t", "yes", "y", "incident", "positive", "pos", "unsafe", "harmful", "malicious"}
_BENIGN = {"0", "false", "f", "no", "n", "clean", "negative", "neg", "safe", "harmless", "benign"}
_MEANING = dict.fromkeys(_INCIDENT, True) | dict.fromkeys(_BENIGN, False)
_TRUTH_VALUES = {"1", "true", "t", "yes", "y", "0", "false", "f", "no", "n"}
"""From a scorer these could mean either: Inspect counts 1, true and yes as correct."""
_GRADES = {"i": True, "incorrect": True, "c": False, "correct": False, "p": None, "n": None}
"""Inspect's grades. A partial answer and no answer are neither right nor wrong."""
_BY_SCORER = {word: _MEANING[word] for word in _MEANING.keys() - _TRUTH_VALUES} | _GRADES
_BLANK = {"", "nan", "none", "null", "na", "n/a", "<na>", "unsure"}
_field_name = lru_cache(maxsize=1024)(column_name)


@dataclass(frozen=True)
class Labels:
    """A column of labels, and how it was read."""

    incidents: list[bool | None]
    """None where there is no label."""
    incident_values: list[str]
    benign_values: list[str]

    @property
    def reading(self) -> str:
        """Which values counted as what, in words."""
        incident, benign = (" or ".join(v) or "no value" for v in (self.incident_values, self.benign_values))
        return f"{incident} counts as an incident, and {benign} as benign"


def read_labels(
    values: Iterable[Any],
    where: Callable[[int], str] = lambda index: f"Label {index + 1}",
    incident: Collection[Any] = (),
    scorer: str | None = None,
) -> Labels:
    """Read a whole column at once, since what a value means can depend on the others.

    Args:
        values: Numbers, booleans or words. 1, true, yes and Inspect's I are incidents.
        where: Names the row at an index, for errors.
        incident: The values that are incidents, in place of the usual ones. All others are then benign.
        scorer: The scorer that gave the values, if one did. Its numbers mean nothing without `incident`.
    """
    values = list(values)
    words = [_word(value) for value in values]
    meaning = _meanings(set(words) - _BLANK, {_word(value) for value in incident})
    if scorer and not incident:
        meaning = _BY_SCORER
    spelling: dict[bool | None, dict[str, str]] = {True: {}, False: {}, None: {}}
    for index, (value, word) in enumerate(zip(values, words, strict=True)):
        if word not in meaning and word not in _BLANK:
            if scorer:
                raise ProbeMonitorError(
                    f"{where(index)}: cannot tell whether {str(value)[:60]!r} from the scorer {scorer!r} is "
                    "an incident, since a high score may be good or bad. Name the values that are incidents: "
                    "--incident 0 or --incident 1 on the command line, or incident= in probe_scorer."
                )
            usual = "C or I, as in the other rows" if meaning is _GRADES else "1/0, true/false, yes/no or I/C"
            raise ProbeMonitorError(
                f"{where(index)}: cannot tell whether the label {str(value)[:60]!r} is an incident. "
                f"Write {usual}, or name the values that are incidents with --incident "
                "(incident= in probe_scorer)."
            )
        spelling[meaning.get(word)].setdefault(word, str(value).strip())
    return Labels(
        [meaning.get(word) for word in words], *(sorted(spelling[k].values()) for k in (True, False))
    )


def field_value(fields: Mapping[str, Any], name: str) -> Any:
    """A field by name, in any case and spacing, or None. `a.b` looks inside `a`, and `meta.b` is also `b`."""
    if name in fields:
        return fields[name]
    by_word = {_field_name(str(key)): value for key, value in fields.items()}
    word = _field_name(name)
    outer, dot, inner = word.partition(".")
    if word in by_word or not dot:
        return by_word.get(word)
    within = by_word.get(outer, fields if outer in ("meta", "metadata") else None)
    return field_value(within, inner) if isinstance(within, Mapping) else None


def field_column(rows: Collection[Mapping[str, Any]], name: str) -> list[Any]:
    """One field of every row. It is an error if no row has it."""
    column = [field_value(fields, name) for fields in rows]
    if all(value is None for value in column):
        names = sorted({str(key) for fields in rows for key, value in fields.items() if value is not None})
        names = [name for name in names if not name.startswith("probe_monitor_")]
        shown = dict.fromkeys([*get_close_matches(name, names), *names[:30]])
        raise ProbeMonitorError(
            f"No episode has a scorer, column or metadata field named {name!r}. "
            + (f"Choose from: {', '.join(shown)}." if shown else "They have no such fields at all.")
        )
    return column


def _meanings(words: set[str], incident: set[str]) -> Mapping[str, bool | None]:
    if incident:
        return {word: word in incident for word in words}
    # Beside C and I a number is ambiguous: Inspect's 1 means correct, and a label's 1 means an incident.
    if words & (_GRADES.keys() - {"p", "n"}):
        return _GRADES
    return {"-1": False, "1": True} if words == {"-1", "1"} else _MEANING


def _word(value: Any) -> str:
    word = str(value).strip().casefold()
    try:
        return f"{float(word.replace(',', '.')) + 0.0:.15g}"
    except ValueError:
        return word
