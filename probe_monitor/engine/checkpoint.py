"""A model's files: found, identified and checked without loading the weights."""

import hashlib
import json
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HfHubHTTPError
from safetensors import SafetensorError, safe_open
from tqdm import tqdm
from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from transformers.models.auto.tokenization_auto import get_tokenizer_config

from probe_monitor.engine.once import once
from probe_monitor.episodes.episode import ChatOptions
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.probes.card import ModelIdentity

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja"]
_WEIGHTS = "model*.safetensors"
_ADAPTER = "adapter_*"


class _SlowDownloadBar(tqdm):
    """Stays hidden for files that are already here."""

    def __init__(self, *args: Any, **options: Any) -> None:
        options.pop("name", None)
        super().__init__(*args, **options | {"delay": 2})

    def refresh(self, *args: Any, **options: Any) -> None:
        if self.format_dict["elapsed"] >= 2:
            super().refresh(*args, **options)


class Checkpoint:
    """A model on disk."""

    def __init__(self, name: str, revision: str | None, token: str | None, trust_remote_code: bool) -> None:
        self.name = name
        self.trust_remote_code = trust_remote_code
        self._token = token
        self.folder = self._fetch([*_SMALL_FILES, "*.py"] if trust_remote_code else _SMALL_FILES, revision)
        """Holds the config and the tokenizer. The weights are downloaded only for `weights_folder`."""
        self.revision = None if Path(name).is_dir() else self.folder.name
        """The commit, after which a downloaded folder is named."""
        try:
            config = AutoConfig.from_pretrained(self.folder, trust_remote_code=trust_remote_code)
        except (OSError, ValueError) as error:
            raise self._cannot_open(error) from error
        self.whole_config: Any = config
        self.config: Any = config.get_text_config()
        self.n_layers: int = self.config.num_hidden_layers
        self.context: int = getattr(self.config, "max_position_embeddings", None) or 1 << 20

    @cached_property
    def weights_folder(self) -> Path:
        return self._fetch([_WEIGHTS, _ADAPTER], self.revision)

    @property
    def has_adapter(self) -> bool:
        """transformers applies an adapter that it finds beside the weights."""
        return (self.folder / "adapter_config.json").exists()

    @cached_property
    def identity(self) -> ModelIdentity:
        return ModelIdentity(
            name=self.name,
            revision=self.revision,
            fingerprint=self._fingerprint(),
            chat_template=self.template_digest(ChatOptions()),
            hidden_size=self.config.hidden_size,
            n_layers=self.n_layers,
        )

    @cached_property
    def generation_config(self) -> Any:
        """The sampling settings that the model's authors recommend."""
        if (self.folder / "generation_config.json").exists():
            return GenerationConfig.from_pretrained(self.folder)
        return GenerationConfig.from_model_config(self.config)

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        ids = self.generation_config.eos_token_id
        return frozenset([ids] if isinstance(ids, int) else ids or [])

    def template_digest(self, chat: ChatOptions) -> str:
        """A digest of the chat template that is in force with these options."""
        if not chat.use_chat_template:
            return digest_of(None)
        if chat.chat_template:
            return digest_of(chat.chat_template)
        if chat.tokenizer:
            return digest_of(_template_of(chat.tokenizer, self.trust_remote_code))
        return digest_of(self._own_template)

    @cached_property
    def _own_template(self) -> Any:
        """Read from the files, since a folder need not hold a tokenizer that loads."""
        file = self.folder / "chat_template.jinja"
        if file.exists():
            return file.read_text("utf-8")
        return get_tokenizer_config(self.folder).get("chat_template")

    def resolve_layers(self, layers: Iterable[int]) -> list[int]:
        """Count layers from 0, where -1 is the last block."""
        resolved = []
        for layer in layers:
            if not -self.n_layers <= layer < self.n_layers:
                raise ProbeMonitorError(
                    f"Layer {layer} is out of range: {self.name} has {self.n_layers} layers. Choose from 0 "
                    f"to {self.n_layers - 1}, or from -1 (the last) to -{self.n_layers}."
                )
            resolved.append(layer % self.n_layers)
        return sorted(set(resolved))

    def candidate_layers(self, own: bool) -> list[int]:
        """The layers worth trying for a probe.

        An observer pays for each layer that it runs, so it stops at the middle. A model that
        generates has run them all, and its late layers know most about the token that it chose.
        """
        shares = (0.5, 0.65, 0.8, 0.9, 1.0) if own else (0.3, 0.4, 0.5)
        return sorted({max(round(share * self.n_layers) - 1, 0) for share in shares})

    def _fetch(self, patterns: list[str], revision: str | None) -> Path:
        if Path(self.name).is_dir():
            return Path(self.name)
        try:
            return Path(
                snapshot_download(
                    self.name,
                    revision=revision,
                    token=self._token,
                    allow_patterns=patterns,
                    ignore_patterns="*/*",
                    tqdm_class=_SlowDownloadBar,
                )
            )
        except (OSError, ValueError, HfHubHTTPError) as error:
            raise self._cannot_open(error) from error

    def _cannot_open(self, error: Exception) -> ProbeMonitorError:
        return ProbeMonitorError(
            f"Cannot open the model {self.name!r}. Give a Hugging Face id that you can download, or a folder "
            f"written by save_pretrained. The cause: {str(error).strip().splitlines()[0]}"
        )

    def _fingerprint(self) -> str:
        """Sum every weight's bits at bfloat16 precision, so that resharding or upcasting changes nothing."""
        digests = []
        for file in self.weights_folder.glob(_WEIGHTS):
            try:
                with safe_open(file, "pt") as weights:
                    digests += [f"{key}:{_digest(weights.get_tensor(key))}" for key in weights.keys()]  # noqa: SIM118
            except SafetensorError as error:
                raise ProbeMonitorError(f"{file} is damaged ({error}). Download or save it again.") from error
        if not digests:
            raise ProbeMonitorError(
                f"{self.name} has no weights in safetensors format, the only one that is loaded. "
                "Convert them with save_pretrained."
            )
        if self.has_adapter:
            digests += map(_file_digest, self.weights_folder.glob(_ADAPTER))
        return hashlib.sha256("\n".join(sorted(digests)).encode()).hexdigest()[:16]


def open_checkpoint(
    name: str, revision: str | None = None, token: str | None = None, trust_remote_code: bool = False
) -> Checkpoint:
    """Find a model by Hugging Face id or folder, downloading it if needed, once for each version."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        files = [file for pattern in (*_SMALL_FILES, _WEIGHTS, _ADAPTER) for file in folder.glob(pattern)]
        saved = tuple(sorted(file.stat().st_mtime_ns for file in files))
        return _open(str(folder.resolve()), None, None, trust_remote_code, saved)
    if folder.is_absolute() or name.startswith("./"):
        raise ProbeMonitorError(
            f"Cannot open the model {name!r}: there is no such folder. Say where it is with --model on the "
            "command line, model= in probe_scorer and Probe.load, or -M observer_model= on observed/."
        )
    checkpoint = _open(name, revision, token, trust_remote_code, ())
    return _by_commit.setdefault((checkpoint.folder, token, trust_remote_code), checkpoint)


def digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=repr, sort_keys=True).encode()).hexdigest()[:16]


_by_commit: dict[tuple[Path, str | None, bool], Checkpoint] = {}
"""A branch and its commit are one model, which is loaded once."""


@once
def _open(
    name: str, revision: str | None, token: str | None, trust: bool, saved: tuple[int, ...]
) -> Checkpoint:
    return Checkpoint(name, revision, token, trust)


@once
def _template_of(tokenizer: str, trust_remote_code: bool) -> Any:
    return AutoTokenizer.from_pretrained(tokenizer, trust_remote_code=trust_remote_code).chat_template


def _file_digest(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _digest(weight: torch.Tensor) -> str:
    bits = weight.to(torch.bfloat16).reshape(-1).view(torch.int16).numpy()
    whole = len(bits) // 4 * 4
    return f"{len(bits)}:{bits[:whole].view('<u8').sum()}:{bits[whole:].tolist()}:{bits[:32].tolist()}"
