"""Opening an expensive thing once, however many samples ask for it at the same moment."""

import threading
from collections.abc import Callable
from functools import cache, wraps
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

loading = threading.RLock()
"""One lock for all loading: transformers' lazy imports are not safe between threads."""


def once(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Like `functools.cache`, but callers that arrive together get the same object."""
    cached: Callable[..., Result] = cache(function)

    @wraps(function)
    def locked(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with loading:
            return cached(*args, **kwargs)

    return locked
