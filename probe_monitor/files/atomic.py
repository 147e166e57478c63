"""Writes that either finish or leave the old file as it was, and that keep a private file private."""

import os
import shutil
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from probe_monitor.files.outputs import refuse_url


@contextmanager
def replacing(path: str | Path, like: Path | None = None) -> Iterator[Path]:
    """Yield a scratch path beside `path`, which takes its place and its mode if the block succeeds.

    Args:
        path: The file to write.
        like: The file whose mode to take if `path` is new.
    """
    refuse_url(path)
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.part")
    original = like if like and not path.exists() else path
    try:
        touch_like(scratch, original)
        yield scratch
        if original.exists():
            shutil.copymode(original, scratch)
        os.replace(scratch, path)
    finally:
        scratch.unlink(missing_ok=True)


def touch_like(path: Path, original: Path) -> None:
    """If `original` exists, make `path` a file that its owner can write, and that no more people can read."""
    if original.exists():
        mode = stat.S_IMODE(original.stat().st_mode) | stat.S_IRUSR | stat.S_IWUSR
        path.touch(mode)
        path.chmod(mode)
