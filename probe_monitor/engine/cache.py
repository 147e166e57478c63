"""Activations on disk, by weights, dtype, layer and tokens."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import platformdirs
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open

from probe_monitor.engine.windows import Pass
from probe_monitor.files.atomic import replacing
from probe_monitor.probes.activations import Activations, Floats

_LOGPROB = "logprob"


def default_cache_folder() -> Path:
    return Path(os.environ.get("PROBE_MONITOR_CACHE") or platformdirs.user_cache_dir("probe-monitor"))


class ActivationCache:
    """One file for each turn and layer, written whole or not at all, so processes can share a folder."""

    def __init__(self, fingerprint: str, dtype: str, folder: str | Path | None = None) -> None:
        self.folder = Path(folder or default_cache_folder()) / "activations-1" / f"{fingerprint}-{dtype}"
        self._dtype = getattr(torch, dtype)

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
                    pass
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
            scratch.write_bytes(safetensors.torch.save({"values": values.contiguous()}))

    def _read(self, key: str, part: int | str) -> Floats:
        return safetensors.torch.load_file(self._path(key, part))["values"].float().numpy()

    def _path(self, key: str, part: int | str) -> Path:
        return self.folder / key[:2] / f"{key}.{part}.safetensors"
