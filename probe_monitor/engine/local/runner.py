"""One forward pass: chunks in, tapped states and logits out."""

import inspect
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch

from probe_monitor.engine.local.attention import PACKED, Packing
from probe_monitor.engine.local.linear import pack_linear_layers
from probe_monitor.engine.local.requests import Chunk
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.probes.activations import Floats

PACKABLE = frozenset(
    {"llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "gemma", "gemma3_text", "gpt2", "olmo2"}
    | {"phi3", "granite", "smollm3"}
)
"""Architectures whose packed pass is tested against a plain one. All others take the plain path."""

_CACHE_NAMES = ("cache", "cache_params", "past_key_values")
Output = tuple[Floats, torch.Tensor | None]


class _DeepEnough(Exception):
    """Ends a forward pass after the last block that anyone reads."""


class Runner:
    """Runs a model on packed sequences if it can, and otherwise on one at a time with its own cache."""

    def __init__(self, model: Any) -> None:
        self.model = model
        config = model.config.get_text_config()
        self.n_layers: int = config.num_hidden_layers
        self.packed = _packable(model.config)
        self.drafts = self.packed and model.device.type == "cpu"
        """Whether to guess tokens ahead. The plain path cannot take a wrong guess back."""
        self._width = config.hidden_size
        self._device = model.device
        parameters = inspect.signature(model.forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in parameters), _CACHE_NAMES[-1])
        self._selects_logits = "logits_to_keep" in parameters
        self._taps: dict[int, torch.Tensor | None] = {}
        self._rows = torch.zeros(0, dtype=torch.long)
        self._last_block: int | None = None
        for index, block in enumerate(_blocks(model, self.n_layers)):
            block.register_forward_hook(partial(self._tap, index))

        heads = getattr(config, "num_attention_heads", 1)
        head_size = getattr(config, "head_dim", None) or self._width // heads
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        self.bytes_per_token_layer: int = 2 * kv_heads * head_size * model.dtype.itemsize
        if self.packed:
            model.set_attn_implementation(PACKED)
            pack_linear_layers(model)
        elif getattr(config, "attn_logit_softcapping", None):
            model.set_attn_implementation("eager")  # SDPA has no soft cap

    def run(self, chunks: Sequence[Chunk]) -> list[Output]:
        """Each chunk's wanted states and logits. They have one depth; the plain path takes one chunk."""
        tokens = np.concatenate([chunk.request.tokens[chunk.start : chunk.stop] for chunk in chunks])
        ends = np.cumsum([chunk.stop - chunk.start for chunk in chunks])
        rows = np.concatenate([np.arange(end - c.outputs, end) for c, end in zip(chunks, ends, strict=True)])
        self._rows = self._tensor(rows)
        layers = sorted({layer for chunk in chunks for layer in chunk.request.layers})
        self._taps = dict.fromkeys(layers)
        wants_logits = any(chunk.request.needs_logits and chunk.outputs for chunk in chunks)
        self._last_block = None if wants_logits else chunks[0].slot.depth - 1

        logits = None
        with suppress(_DeepEnough):
            logits = self._forward(self._tensor(tokens)[None], chunks)
        taps = [tap.to(self._device) for tap in self._taps.values() if tap is not None]
        states = np.zeros((len(rows), 0, self._width), np.float32)
        if taps:
            states = torch.stack(taps, dim=1).cpu().float().numpy()

        outputs, stop = [], 0
        for chunk in chunks:
            request, slot = chunk.request, chunk.slot
            slot.tokens[chunk.start : chunk.stop] = request.tokens[chunk.start : chunk.stop]
            slot.filled = chunk.stop
            start, stop = stop, stop + chunk.outputs
            own = states[start:stop, [layers.index(layer) for layer in request.layers]]
            outputs.append((own, logits[start:stop] if logits is not None and request.needs_logits else None))
        return outputs

    def _forward(self, tokens: torch.Tensor, chunks: Sequence[Chunk]) -> torch.Tensor:
        if self.packed:
            positions = np.concatenate([np.arange(chunk.start, chunk.stop) for chunk in chunks])
            return self.model(
                tokens,
                position_ids=self._tensor(positions)[None],
                use_cache=False,
                logits_to_keep=self._rows,
                packing=Packing(chunks),
            ).logits[0]
        (chunk,) = chunks
        options: dict[str, Any] = {self._cache_name: chunk.slot.native}
        if self._selects_logits:
            options["logits_to_keep"] = chunk.outputs
        output = self.model(tokens, use_cache=True, **options)
        chunk.slot.native = next(output[name] for name in _CACHE_NAMES if name in output)
        return output.logits[0, -chunk.outputs :]

    def _tap(self, index: int, block: Any, inputs: Any, output: Any) -> None:
        if index in self._taps:
            hidden = output[0] if isinstance(output, tuple) else output
            self._taps[index] = hidden[0, self._rows.to(hidden.device)]
        if index == self._last_block:
            raise _DeepEnough

    def _tensor(self, values: Any) -> torch.Tensor:
        return torch.as_tensor(values, dtype=torch.long, device=self._device)


def _packable(config: Any) -> bool:
    """Frequencies that change with a sequence's length cannot be shared by a batch or kept for reuse."""
    rope = str(getattr(config, "rope_parameters", None))
    return (
        config.model_type in PACKABLE
        and set(getattr(config, "layer_types", None) or []) <= {"full_attention", "sliding_attention"}
        and not getattr(config, "attn_logit_softcapping", None)
        and not getattr(config, "use_bidirectional_attention", False)
        and "dynamic" not in rope
        and "longrope" not in rope
    )


def _blocks(model: Any, n_layers: int) -> torch.nn.ModuleList:
    for module in model.get_decoder().modules():
        if isinstance(module, torch.nn.ModuleList) and len(module) == n_layers:
            return module
    raise ProbeMonitorError(
        f"Cannot find the {n_layers} blocks of this {type(model).__name__}. Use a decoder-only model."
    )
