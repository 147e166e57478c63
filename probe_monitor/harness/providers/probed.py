"""`probed/<model>`: an open-weights model whose own activations are scored as it generates."""

import asyncio
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import httpx
from inspect_ai.model import GenerateConfig, ModelOutput

from probe_monitor.engine.once import loading
from probe_monitor.harness.gate.watching import GenerateRequest, WatchedAPI
from probe_monitor.harness.providers.probed_args import ProbedArgs
from probe_monitor.probes.runtime import ProbeFile
from probe_monitor.probes.trace import Trace
from probe_monitor.probes.watch import Watch

if TYPE_CHECKING:
    from probe_monitor.harness.gate.monitor import Monitor
    from probe_monitor.harness.providers.probed_model import ProbedModel


class ProbedAPI(WatchedAPI):
    """Inspect also builds providers that it never calls, so torch and the model load on first use."""

    def __init__(
        self,
        model_name: str,
        base_url: str | None = None,
        api_key: str | None = None,
        config: GenerateConfig = GenerateConfig(),  # noqa: B008
        probe: str | list[str] | None = None,
        **model_args: Any,
    ) -> None:
        super().__init__(model_name, base_url, api_key, config, probe, model_args)
        self._args = ProbedArgs.read(model_args)
        self._opened: ProbedModel | None = None

    async def check(self, probe: ProbeFile) -> None:
        await (await self._model()).source.check(probe)

    async def generate_watched(
        self, request: GenerateRequest, watches: list[Watch]
    ) -> tuple[ModelOutput, dict[str, Trace]]:
        return await (await self._model()).generate(request, watches)

    def salt_cache_key(self, config: GenerateConfig, monitors: Sequence["Monitor"]) -> None:
        """A cached turn brings the traces that it was stored with, and a gate may have cut it short."""
        salt = [f"{w.probe.name} {w.probe.hash} {w.threshold} {w.halt}" for w in self.watches(monitors)]
        if salt:
            config.extra_body = (config.extra_body or {}) | {"probe_monitor": salt}

    async def tokenize(self, text: str) -> list[int]:
        return await asyncio.to_thread((await self._model()).renderer.encode, text)

    async def count_text_tokens(self, text: str) -> int:
        return len(await self.tokenize(text))

    def should_retry(self, ex: Exception) -> bool:
        """A vLLM server that has answered before is busy, or is restarting."""
        return self._args.engine == "vllm" and isinstance(ex, httpx.HTTPError)

    def max_tokens(self) -> int:
        return 2048

    def max_connections(self) -> int:
        return 64

    async def _model(self) -> "ProbedModel":
        return self._opened or await asyncio.to_thread(self._open)

    def _open(self) -> "ProbedModel":
        with loading():
            from probe_monitor.harness.providers.probed_model import ProbedModel

            self._opened = self._opened or ProbedModel(
                self.model_name, self._args, self.base_url, self.api_key
            )
            return self._opened
