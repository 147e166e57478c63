"""Opening an expensive thing once, however many samples ask for it at the same moment."""

import atexit
import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_lock = threading.RLock()
"""One lock for all loading: transformers' lazy imports are not safe between threads."""


@contextmanager
def loading() -> Iterator[None]:
    """Import or load something large, alone.

    torch and transformers make a million objects that live as long as the process. Searching them for
    garbage takes seconds, as they are made and again at exit, so both searches are skipped.
    """
    with _lock:
        collecting = gc.isenabled()
        gc.disable()
        atexit.unregister(gc.freeze)
        atexit.register(gc.freeze)
        try:
            yield
        finally:
            if not gc.get_freeze_count():
                # Unfreezing moves objects to the oldest generation, which the collector seldom searches.
                gc.freeze()
                gc.unfreeze()
            if collecting:
                gc.enable()


def once(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Like `functools.cache`, but callers that arrive together get the same object."""
    cached: Callable[..., Result] = cache(loading()(function))

    @wraps(function)
    def locked(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with _lock:
            return cached(*args, **kwargs)

    return locked
