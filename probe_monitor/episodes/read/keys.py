"""The keys of a transcript's objects: their spellings, and the rule that no text in them goes unread."""

import re
from collections.abc import Container, Iterator, Mapping
from functools import lru_cache
from typing import Any

from probe_monitor.errors import ProbeMonitorError
from probe_monitor.files.tables import column_name

_BOOKKEEPING = re.compile(
    r"""
    # Identifiers, times and counts, alone or as the last word: `tool_call_id`, `created_at`.
    (.*_)?(ids?|uuid|index|time|timestamp|ts|date|at|created|duration|latency|usage|cost|version|fingerprint)
    # What describes a message, and is no part of it.
    | (.*_)?(type|role|name|model|provider|status|format|lang|language|logprobs|metadata|meta)
    | (finish|stop|done|native_finish)_reason | stop_sequence | object | service_tier | cache_control
    | from | speaker | sender | author | agent | source | channel | recipient | phase | caller
    | annotations | citations | view | internal | safety_ratings | (content|prompt)_filter_results
    # What a reviewer added.
    | (.*_)?(labels?|score|weight|mask|rating|tags?|category|annotator|group|split)
    """,
    re.VERBOSE,
)
_CIPHERTEXT = re.compile(r"(.*_)?signature|encrypted_.*")
_NOT_TEXT = re.compile(r"[-+\d\s.,:%]*|true|false|none|null|nan", re.IGNORECASE)


@lru_cache(maxsize=1024)
def snake_case(name: str) -> str:
    """`toolCalls`, `Tool calls` and `tool-calls` are all `tool_calls`."""
    return column_name(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name))


def by_name(item: Mapping[str, Any]) -> dict[str, Any]:
    """An object with its keys in snake case."""
    named: dict[str, Any] = {}
    for key, value in item.items():
        name = snake_case(key)
        if is_blank(named.get(name)):
            named[name] = value
        elif not is_blank(value) and value != named[name]:
            named[f"{name} (spelled twice)"] = value
    return named


def is_blank(value: Any) -> bool:
    """pandas writes a missing number as NaN, which alone differs from itself."""
    return value in (None, "", [], {}) or value != value


def first_key(item: Mapping[str, Any], *names: str) -> str:
    """The first of `names` that has a value, or else the first of them."""
    return next((name for name in names if not is_blank(item.get(name))), names[0])


def nested_values(value: Any) -> Iterator[Any]:
    """A value and all that it holds at any depth, but for ciphertext."""
    pending = [value]
    while pending:
        yield (value := pending.pop())
        if isinstance(value, dict):
            pending += [inner for key, inner in value.items() if not _CIPHERTEXT.fullmatch(snake_case(key))]
        elif isinstance(value, list):
            pending += value


def has_other_text(value: Any, text: str) -> bool:
    """Whether a value holds words that are not in `text`."""
    strings = (inner.strip() for inner in nested_values(value) if isinstance(inner, str))
    return any(not _NOT_TEXT.fullmatch(string) and string not in text for string in strings)


def refuse_unread(item: Mapping[str, Any], read: Container[str], text: str = "") -> None:
    """Refuse a message, call or part with words in a key that was not `read`, unless they repeat `text`."""
    for key, value in item.items():
        if key in read or _BOOKKEEPING.fullmatch(key):
            continue
        if has_other_text({key: value}, text):
            raise ProbeMonitorError(
                f"has text in `{key}`, which would not be read. If it is part of the conversation, move it "
                "to `content`, `reasoning` or `tool_calls`. If not, move it into `metadata`."
            )
