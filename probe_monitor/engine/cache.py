"""Activations on disk, by weights, dtype, layer and tokens, within a bound on their size."""

import hashlib
import os
import threading
from collections.abc import Container, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open

from probe_monitor.engine.windows import Pass
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.files.atomic import replacing
from probe_monitor.files.locations import default_cache_folder
from probe_monitor.probes.activations import Activations, Floats

_LOGPROB = "logprob"
_DEFAULT_GIGABYTES = 20


def _limit_in_bytes() -> float:
    text = os.environ.get("PROBE_MONITOR_CACHE_GB") or str(_DEFAULT_GIGABYTES)
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise ProbeMonitorError(f"PROBE_MONITOR_CACHE_GB is {text!r}. Give a number of gigabytes, such as 50.")


class _Bound:
    """Keeps a folder within a size, by removing the files that were least recently used."""

    def __init__(self, folder: Path, limit: float) -> None:
        self._folder, self._limit = folder, limit
        self._room = 0.0
        """How much may be written before the folder is measured again."""
        self._lock = threading.Lock()

    def count(self, written: int, in_use: Container[str]) -> None:
        with self._lock:
            self._room -= written
            if self._room < 0:
                size = self._evict(in_use)
                # Files in use can exceed the limit, and must not make every write measure the folder.
                self._room = max(self._limit - size, size / 20)

    def _evict(self, in_use: Container[str]) -> int:
        """The size that is left."""
        files = []
        for path in self._folder.glob("*/*/*.safetensors"):
            with suppress(FileNotFoundError):  # another process removed it
                stat = path.stat()
                files.append((stat.st_mtime_ns, stat.st_size, path))
        total = sum(size for _, size, _ in files)
        for _, size, path in sorted(files):
            if total > 0.9 * self._limit and path.name.partition(".")[0] not in in_use:
                path.unlink(missing_ok=True)
                total -= size
        return total


_bound_of = cache(_Bound)


class ActivationCache:
    """One file for each turn and layer, written whole or not at all, so processes can share a folder."""

    def __init__(self, fingerprint: str, dtype: str, folder: str | Path | None = None) -> None:
        self.folder = Path(folder or default_cache_folder()) / "activations-1" / f"{fingerprint}-{dtype}"
        self._dtype = getattr(torch, dtype)
        self._bound = _bound_of(self.folder.parent, _limit_in_bytes())
        self.in_use: set[str] = set()
        """The keys that a running job will load, which its own writes never evict."""

    @staticmethod
    def key(passes: Sequence[Pass]) -> str:
        digest = hashlib.sha256()
        for tokens, start in passes:
            digest.update(np.array([len(tokens), start], "<i4").tobytes() + tokens.astype("<i4").tobytes())
        return digest.hexdigest()[:32]

    def has(self, key: str, layers: Sequence[int], logprob: bool) -> bool:
        """A file that is cut short or damaged counts as missing, and will be written again."""
        parts: Sequence[int | str] = [*layers, _LOGPROB] if logprob else layers
        try:
            for part in parts:
                with safe_open(self._path(key, part), "pt"):
                    self._mark_used(self._path(key, part))
        except (FileNotFoundError, SafetensorError):
            return False
        return True

    def save(self, key: str, activations: Activations) -> None:
        for index, layer in enumerate(activations.layers):
            self._write(key, layer, torch.tensor(activations.states[:, index], dtype=self._dtype))
        if activations.logprob is not None:
            self._write(key, _LOGPROB, torch.tensor(activations.logprob))

    def load(self, key: str, layers: Sequence[int], logprob: bool) -> Activations:
        states = np.stack([self._read(key, layer) for layer in layers], axis=1)
        return Activations(tuple(layers), states, self._read(key, _LOGPROB) if logprob else None)

    def _write(self, key: str, part: int | str, values: torch.Tensor) -> None:
        with replacing(self._path(key, part)) as scratch:
            written = scratch.write_bytes(safetensors.torch.save({"values": values.contiguous()}))
        self._bound.count(written, self.in_use)

    @staticmethod
    def _mark_used(path: Path) -> None:
        with suppress(OSError):  # the folder may be read-only
            os.utime(path)

    def _read(self, key: str, part: int | str) -> Floats:
        return safetensors.torch.load_file(self._path(key, part))["values"].float().numpy()

    def _path(self, key: str, part: int | str) -> Path:
        return self.folder / key[:2] / f"{key}.{part}.safetensors"
