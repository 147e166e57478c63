"""`observed/<model>`: any Inspect model, with a local one reading each of its turns before a tool runs."""

import inspect
from collections.abc import Callable
from functools import cached_property
from typing import Any

from inspect_ai.model import (
    ChatMessage,
    GenerateConfig,
    ModelAPI,
    ModelOutput,
    ServedModelUsage,
    get_model,
)
from inspect_ai.tool import ToolChoice, ToolInfo

from probe_monitor.engine.transcript import Sampled, Turn
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.harness.observer import Observer
from probe_monitor.harness.scope import active_monitors
from probe_monitor.harness.watching import Generated, ProbePaths, WatchedAPI
from probe_monitor.probes.runtime import ProbeFile
from probe_monitor.probes.trace import Trace
from probe_monitor.probes.watch import Watch


class ObservedAPI(WatchedAPI):
    """It calls the wrapped provider, not its `Model`, so that a call is logged and counted once."""

    def __init__(
        self,
        model_name: str,
        base_url: str | None = None,
        api_key: str | None = None,
        config: GenerateConfig = GenerateConfig(),  # noqa: B008
        probe: ProbePaths | None = None,
        observer_model: str | None = None,
        observer_device: str | None = None,
        observer_dtype: str | None = None,
        observer_window: int | None = None,
        **model_args: Any,
    ) -> None:
        if "/" not in model_name:
            raise ProbeMonitorError(
                f"observed/{model_name} names no provider. Write observed/<provider>/<model>, "
                "such as observed/openai/gpt-5."
            )
        super().__init__(model_name, base_url, api_key, config, probe)
        self._observer = Observer(observer_model, observer_device, observer_dtype, observer_window)
        self._arguments = {"base_url": base_url, "api_key": api_key, "config": config, **model_args}

    @cached_property
    def wrapped(self) -> ModelAPI:
        """Built on first use, so that `inspect score` needs neither its weights nor its key."""
        return get_model(self.model_name, memoize=False, **self._arguments).api

    async def check(self, probe: ProbeFile) -> None:
        await self._observer.open(probe)

    async def generate_watched(
        self,
        input: list[ChatMessage],
        tools: list[ToolInfo],
        tool_choice: ToolChoice,
        config: GenerateConfig,
        watches: list[Watch],
    ) -> tuple[Generated, dict[str, Trace]]:
        generated = await self.wrapped.generate(input, tools, tool_choice, config)
        output = generated[0] if isinstance(generated, tuple) else generated
        if isinstance(output, Exception) or output.empty:
            return generated, {}
        turn = Turn(input, output.message, tools=tools, sampled=Sampled.from_metadata(output.metadata))
        return generated, await self._observer.read(turn, watches)

    def pool_key(self) -> str:
        return f"{type(self.wrapped).__name__}:{self.wrapped.connection_key()}"

    def served_model_usage(self, output: ModelOutput) -> list[ServedModelUsage] | None:
        """Price a call as the wrapped model's, even where its price was set under that name alone."""
        own = [ServedModelUsage(model=self.model_name, usage=output.usage)] if output.usage else None
        return self.wrapped.served_model_usage(output) or own

    def supports_remote_mcp(self) -> bool:
        """A provider runs a remote server's tools itself, before any gate could see the call."""
        return self.wrapped.supports_remote_mcp() and not any(monitor.gate for monitor in active_monitors())

    async def aclose(self) -> None:
        if "wrapped" in vars(self):
            await self.wrapped.aclose()

    def close(self) -> None:
        if "wrapped" in vars(self):
            self.wrapped.close()


def _forwarded(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self.wrapped, name)(*args, **kwargs)


# Retries, limits, token counts and whatever a later Inspect adds are all the wrapped provider's.
for _name, _method in vars(ModelAPI).items():
    if inspect.isfunction(_method) and not _name.startswith("_") and getattr(ObservedAPI, _name) is _method:
        setattr(ObservedAPI, _name, _forwarded(_name))
