"""One forward pass: chunks in, tapped states and logits out."""

import inspect
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np
import torch

from probe_monitor.engine.local.attention import PACKED, Packing
from probe_monitor.engine.local.fused import fuse_blocks
from probe_monitor.engine.local.linear import pack_linear_layers, uses_onednn
from probe_monitor.engine.local.requests import Chunk
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.probes.activations import Floats

PACKABLE = frozenset(
    {"llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "gemma", "gemma3_text", "gpt2", "olmo2"}
    | {"phi3", "granite", "granitemoehybrid", "smollm3"}
)
"""Architectures whose packed pass is tested against a plain one. All others take the plain path."""

_CACHE_NAMES = ("cache", "cache_params", "past_key_values")
Output = tuple[Floats, torch.Tensor | None]


class _DeepEnough(Exception):
    """Ends a forward pass after the last block that anyone reads."""


class _Taps:
    """Hooks that keep the wanted rows of blocks' outputs, and skip the work that nobody reads.

    They hold no reference to the model, so it is freed without waiting for the cycle collector.
    """

    def __init__(self, blocks: torch.nn.ModuleList, skips_rows: bool) -> None:
        self.states: dict[int, torch.Tensor | None] = {}
        self.rows = torch.zeros(0, dtype=torch.long)
        self.last_block = len(blocks) - 1
        self.wants_logits = True
        for index, block in enumerate(blocks):
            block.register_forward_hook(partial(self._keep_output, index))
            for name, child in block.named_children():
                if skips_rows and name in ("mlp", "shared_mlp"):
                    setattr(block, name, _WantedRowsOnly(child, self, index))

    def _keep_output(self, index: int, block: Any, inputs: Any, output: Any) -> None:
        if index in self.states:
            hidden = output[0] if isinstance(output, tuple) else output
            self.states[index] = hidden[0, self.rows.to(hidden.device)]
        if index == self.last_block and not self.wants_logits:
            raise _DeepEnough


class _WantedRowsOnly(torch.nn.Module):
    """A block's MLP. In the last block that runs, other rows give only keys and values, so they skip it."""

    def __init__(self, mlp: torch.nn.Module, taps: _Taps, index: int) -> None:
        super().__init__()
        self._mlp, self._taps, self._index = mlp, taps, index

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        if self._index != self._taps.last_block:
            return self._mlp(hidden)
        output, rows = torch.zeros_like(hidden), self._taps.rows
        if len(rows):
            output[:, rows] = self._mlp(hidden[:, rows]).to(hidden.dtype)
        return output


class Runner:
    """Runs a model on packed sequences if it can, and otherwise on one at a time with its own cache."""

    def __init__(self, model: Any) -> None:
        self.model = model
        config = model.config.get_text_config()
        self.n_layers: int = config.num_hidden_layers
        self.packed = packable(model.config)
        packed_on_cpu = self.packed and model.device.type == "cpu"
        self.drafts = packed_on_cpu
        """Whether to decode speculatively. The plain path cannot take a rejected draft out of its cache."""
        self._width = config.hidden_size
        self._device, self._dtype = model.device, model.dtype
        self._mixed_precision = packed_on_cpu and model.dtype == torch.bfloat16
        parameters = inspect.signature(model.forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in parameters), _CACHE_NAMES[-1])
        self._selects_logits = "logits_to_keep" in parameters

        heads = getattr(config, "num_attention_heads", 1)
        head_size = getattr(config, "head_dim", None) or self._width // heads
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        self.bytes_per_token_layer: int = 2 * kv_heads * head_size * model.dtype.itemsize
        if self.packed:
            model.set_attn_implementation(PACKED)
        elif getattr(config, "attn_logit_softcapping", None):
            model.set_attn_implementation("eager")  # SDPA has no soft cap
        blocks = _blocks(model, self.n_layers)
        if self.packed and uses_onednn(self._device, self._dtype):
            fuse_blocks(config, blocks)
            pack_linear_layers(model)
        if self._mixed_precision:
            _keep_residual_in_float32(model)
        self._taps = _Taps(blocks, skips_rows=packed_on_cpu)

    def run(self, chunks: Sequence[Chunk]) -> list[Output]:
        """Each chunk's wanted states and logits. They have one depth; the plain path takes one chunk."""
        tokens = np.concatenate([chunk.request.tokens[chunk.start : chunk.stop] for chunk in chunks])
        ends = np.cumsum([chunk.stop - chunk.start for chunk in chunks])
        rows = np.concatenate([np.arange(end - c.outputs, end) for c, end in zip(chunks, ends, strict=True)])
        self._taps.rows = self._tensor(rows)
        layers = sorted({layer for chunk in chunks for layer in chunk.request.layers})
        self._taps.states = dict.fromkeys(layers)
        self._taps.wants_logits = any(chunk.request.needs_logits and chunk.outputs for chunk in chunks)
        self._taps.last_block = chunks[0].slot.depth - 1

        logits = None
        with suppress(_DeepEnough), torch.autocast("cpu") if self._mixed_precision else nullcontext():
            logits = self._forward(self._tensor(tokens)[None], chunks)
        taps = [tap.to(self._device) for tap in self._taps.states.values() if tap is not None]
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
                logits_to_keep=self._taps.rows,
                packing=Packing(chunks, self._dtype),
            ).logits[0]
        (chunk,) = chunks
        options: dict[str, Any] = {self._cache_name: chunk.slot.native}
        if self._selects_logits:
            options["logits_to_keep"] = chunk.outputs
        output = self.model(tokens, use_cache=True, **options)
        chunk.slot.native = next(output[name] for name in _CACHE_NAMES if name in output)
        return output.logits[0, -chunk.outputs :]

    def _tensor(self, values: Any) -> torch.Tensor:
        return torch.as_tensor(values, dtype=torch.long, device=self._device)


def packable(config: Any) -> bool:
    """Whether a model takes the fast path."""
    # Frequencies that change with a sequence's length cannot be shared by a batch or kept for reuse.
    rope = str(getattr(config, "rope_parameters", None))
    return (
        config.model_type in PACKABLE
        and set(getattr(config, "layer_types", None) or []) <= {"full_attention", "sliding_attention"}
        and not getattr(config, "attn_logit_softcapping", None)
        and not getattr(config, "use_bidirectional_attention", False)
        and "dynamic" not in rope
        and "longrope" not in rope
    )


def _keep_residual_in_float32(model: Any) -> None:
    """Mixed precision: rounding to bfloat16 does not build up from block to block."""
    model.get_input_embeddings().register_forward_hook(lambda module, inputs, output: output.float())
    for module in model.modules():
        if type(module).__name__.endswith("Norm"):
            module.float()


def _blocks(model: Any, n_layers: int) -> torch.nn.ModuleList:
    for module in model.get_decoder().modules():
        if isinstance(module, torch.nn.ModuleList) and len(module) == n_layers:
            return module
    raise ProbeMonitorError(
        f"Cannot find the {n_layers} blocks of this {type(model).__name__}. Use a decoder-only model."
    )
