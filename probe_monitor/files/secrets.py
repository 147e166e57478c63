"""Keeping keys out of the errors that are shown or logged."""

import os
import re

_SECRET_NAME = "key|token|secret|password|authorization"
_SECRET = re.compile(
    rf"""(?:(?:{_SECRET_NAME})['"]?\s*[=:]\s*(?:bearer\s+)?|\bbearer\s+)\S+  # After a name
    | \b(?:sk|hf)[-_]\S+  # With a well-known prefix
    | (?<=://)[^\s/@]+(?=@)  # In a URL
    | (?<![\w-])(?=[\w-]*\d)[\w-]{{32,}}  # Too long for a word
    """,
    re.IGNORECASE | re.VERBOSE,
)
_HIDDEN = "[hidden]"


def without_secrets(text: str) -> str:
    """Hide the keys that are in the environment, and whatever looks like one."""
    for name, value in os.environ.items():
        if len(value) >= 8 and re.search(_SECRET_NAME, name, re.IGNORECASE):
            text = text.replace(value, _HIDDEN)
    return _SECRET.sub(_HIDDEN, text)
