"""Tokens and activations from a vLLM server that runs vllm-lens.

A turn is generated without capture, which leaves the server's prefix cache on. One prefill of the
finished turn then gives every token's state, the last one's too.
"""

import asyncio
import base64
import os
from collections.abc import Sequence
from typing import Any

import httpx
import numpy as np
import torch
import zstandard

from probe_monitor.engine.chat.detokenize import Detokenizer
from probe_monitor.engine.chat.encoding import TokenIds
from probe_monitor.engine.checkpoint import Checkpoint
from probe_monitor.engine.local.generation import Completion, Ending
from probe_monitor.engine.local.sampling import Sampling
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.probes.activations import Activations, Floats
from probe_monitor.probes.reference import TOLERANCE
from probe_monitor.probes.runtime import ProbeFile
from probe_monitor.probes.watch import Watch, layers_of, trace_turn

CAPTURE_ATTEMPTS = 3
_PREEMPTED = f"the vLLM server preempted the capture of activations {CAPTURE_ATTEMPTS} times"
_COMPARED_UNITS = 128
"""Enough of a state's width to tell it from another."""


class VllmSource:
    """A server's model. Only its tokenizer and config are needed here."""

    def __init__(self, checkpoint: Checkpoint, name: str, base_url: str | None, api_key: str | None) -> None:
        url = base_url or os.environ.get("VLLM_BASE_URL")
        if not url:
            raise ProbeMonitorError(
                "engine=vllm needs the server's address, such as http://localhost:8000/v1. "
                "Give --model-base-url, or set VLLM_BASE_URL."
            )
        key = api_key or os.environ.get("VLLM_API_KEY")
        self._url = url.rstrip("/").removesuffix("/v1") + "/v1"
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._tls = httpx.create_ssl_context()
        self._checkpoint = checkpoint
        self._name = name
        self._checked: dict[str, str] = {}
        # The prefill that reads a turn must have room to sample one token more.
        self.context = (self._served_context() or checkpoint.context) - 1

    @property
    def fingerprint(self) -> str:
        return next(iter(self._checked.values()), None) or self._checkpoint.identity.fingerprint

    async def check(self, probe: ProbeFile) -> None:
        if probe.hash in self._checked:
            return
        reference, model = probe.card.reference, probe.card.model
        if reference is None:
            raise ProbeMonitorError(
                f"The probe {probe.name!r} has no reference activations to check the server's model against. "
                "Rebuild it with `probe-monitor train`."
            )
        config = self._checkpoint.config
        distance = float("inf")
        if (config.hidden_size, self._checkpoint.n_layers) == (model.hidden_size, model.n_layers):
            states = await self._capture(reference.token_ids, [reference.layer], 0)
            if states is None:
                raise ProbeMonitorError(
                    f"The probe {probe.name!r} could not be checked: {_PREEMPTED}. "
                    "Lower --max-connections, or give the server more memory for its KV cache."
                )
            distance = reference.distance(states[:, 0])
        if not distance <= TOLERANCE:
            raise ProbeMonitorError(
                f"The probe {probe.name!r} was trained on {model.name} and cannot read another model: the "
                f"activations of the server's {self._name} differ by {distance:.0%}, and at most "
                f"{TOLERANCE:.0%} is allowed. Serve {model.name}, unquantised."
            )
        self._checked[probe.hash] = model.fingerprint

    async def complete(
        self, prompt: TokenIds, settings: Sampling, decoder: Detokenizer, watches: Sequence[Watch]
    ) -> Completion:
        choice = (await self._post(prompt.tolist(), **_parameters(settings)))["choices"][0]
        if not choice.get("token_ids") or choice["finish_reason"] not in ("stop", "length"):
            raise ProbeMonitorError(
                f"The vLLM server gave no token ids, or ended the turn with {choice['finish_reason']!r}. "
                "See the server's log."
            )
        for token in choice["token_ids"]:
            decoder.add(token, visible=token not in self._checkpoint.end_tokens)
        tokens, logprobs = decoder.tokens(), choice["logprobs"]["token_logprobs"]
        traces = {}
        if watches:
            layers = layers_of(watches)
            states = await self._capture(prompt.tolist() + tokens.ids, layers, len(prompt) - 1)
            if states is None:
                traces = {watch.probe.name: watch.unread(_PREEMPTED) for watch in watches}
            else:
                activations = Activations(tuple(layers), states, np.array(logprobs, np.float32))
                traces = await asyncio.to_thread(trace_turn, watches, activations, tokens)
        tops = choice["logprobs"]["top_logprobs"] if settings.top_logprobs else []
        alternatives = [_likeliest(top, settings.top_logprobs) for top in tops]
        ending: Ending = "stop" if choice["finish_reason"] == "stop" else "max_tokens"
        text = tokens.text[: decoder.find_stop(settings.stop)]
        return Completion(tokens, text, ending, logprobs, alternatives, traces, None)

    async def _capture(self, tokens: list[int], layers: list[int], first: int) -> Floats | None:
        """States [positions, layers, width] from `first` on, or None if every attempt was preempted."""
        for _ in range(CAPTURE_ATTEMPTS):
            states = await self._prefill(tokens, layers)
            if not await asyncio.to_thread(_restarts, states[0], np.array(tokens)):
                return states[:, first:].transpose(0, 1).float().numpy()
        return None

    async def _prefill(self, tokens: list[int], layers: list[int]) -> torch.Tensor:
        """States [layers, positions, width]. The layers must be ascending, and in a list."""
        reply = await self._post(tokens, max_tokens=1, vllm_xargs={"output_residual_stream": layers})
        packed = (reply.get("activations") or {}).get("residual_stream")
        if not packed:
            raise ProbeMonitorError(
                f"The server at {self._url} returned no activations. Install vllm-lens there and restart it."
            )
        expected = [len(layers), len(tokens), self._checkpoint.config.hidden_size]
        if packed["shape"] != expected:
            raise ProbeMonitorError(
                f"The server returned activations of shape {packed['shape']}, not {expected}. "
                f"Check that it serves {self._name} with vllm-lens."
            )
        return await asyncio.to_thread(_unpack, packed)

    async def _post(self, prompt: list[int], **parameters: Any) -> Any:
        # Closing the connection, as a cancelled call does, makes the server drop the request.
        async with httpx.AsyncClient(headers=self._headers, verify=self._tls, timeout=None) as client:
            body = {"model": self._name, "prompt": prompt, **parameters}
            response = await client.post(f"{self._url}/completions", json=body)
        if response.is_client_error and response.status_code != httpx.codes.TOO_MANY_REQUESTS:
            raise ProbeMonitorError(f"The vLLM server refused the request: {response.text[:500]}")
        return response.raise_for_status().json()

    def _served_context(self) -> int | None:
        try:
            response = httpx.get(f"{self._url}/models", headers=self._headers, verify=self._tls, timeout=60)
            served = {model["id"]: model for model in response.raise_for_status().json()["data"]}
        except httpx.HTTPError as error:
            raise ProbeMonitorError(
                f"No vLLM server answers at {self._url} ({error}). Check the address and VLLM_API_KEY."
            ) from error
        if self._name not in served:
            raise ProbeMonitorError(
                f"The server at {self._url} serves {', '.join(served)}, not {self._name}. Use that name, "
                "with -M model_path= if the tokenizer is kept under another."
            )
        return served[self._name].get("max_model_len")


def _parameters(settings: Sampling) -> dict[str, Any]:
    """Every setting is sent, so that the server's own defaults play no part."""
    return {
        "max_tokens": settings.max_tokens,
        "temperature": settings.temperature,
        "top_k": settings.top_k or 0,
        "top_p": settings.top_p or 1.0,
        "min_p": settings.min_p or 0.0,
        "seed": settings.seed,
        "repetition_penalty": settings.repetition_penalty,
        "frequency_penalty": settings.frequency_penalty,
        "presence_penalty": settings.presence_penalty,
        "logit_bias": settings.logit_bias or None,
        "stop": settings.stop,
        "logprobs": settings.top_logprobs,
        "skip_special_tokens": False,
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
    }


def _likeliest(top: dict[str, float], count: int) -> list[tuple[int, float]]:
    """The server lists the sampled token too, wherever it ranks."""
    names = sorted(top, key=top.__getitem__, reverse=True)[:count]
    return [(int(name.removeprefix("token_id:")), top[name]) for name in names]


def _unpack(packed: dict[str, Any]) -> torch.Tensor:
    dtype = getattr(torch, packed["original_dtype"].removeprefix("torch."))
    data = bytearray(zstandard.decompress(base64.b64decode(packed["data"])))
    return torch.frombuffer(data, dtype=dtype).view(packed["shape"])


def _restarts(states: torch.Tensor, tokens: np.ndarray) -> bool:
    """Whether one layer's states [positions, width] begin again part of the way through.

    vLLM runs a preempted request again from its first token. vllm-lens appends the second run to the first
    and trims the whole to the prompt's length, so the shape is right and the later rows are not.
    """
    rows = states[:, :_COMPARED_UNITS].float().numpy()
    for start in np.flatnonzero(_same_state(rows[1:], rows[0])) + 1:
        # Equal tokens can have equal states, as a doubled start token does. Unequal ones cannot.
        offset = np.argmax(tokens[start:] != tokens[:-start])
        if _same_state(rows[start + offset], rows[offset]):
            return True
    return False


def _same_state(rows: Floats, state: Floats) -> np.ndarray:
    """A rerun rounds differently. The median ignores the few huge units that unlike states can share."""
    return np.median(np.abs(rows - state), axis=-1) <= TOLERANCE * np.median(np.abs(state))
