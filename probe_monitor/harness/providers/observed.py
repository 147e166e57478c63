"""`observed/<model>`: any Inspect model, with a local one reading each of its turns before a tool runs."""

import inspect
from collections.abc import Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any

from inspect_ai.model import (
    GenerateConfig,
    Model,
    ModelAPI,
    ModelOutput,
    ServedModelUsage,
    get_model,
    get_model_info,
)

from probe_monitor.episodes.episode import Turn
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.harness.gate.attempts import current_attempt
from probe_monitor.harness.gate.monitor import current_monitors
from probe_monitor.harness.gate.policy import ProbePaths
from probe_monitor.harness.gate.watching import Generated, GenerateRequest, WatchedAPI
from probe_monitor.probes.runtime import ProbeFile
from probe_monitor.probes.trace import Trace
from probe_monitor.probes.watch import Watch
from probe_monitor.scoring.observer import Observer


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
        super().__init__(model_name, base_url, api_key, config, probe, model_args)
        self._observer = Observer(observer_model, observer_device, observer_dtype, observer_window)
        self._arguments = {"base_url": base_url, "api_key": api_key, "config": config, **model_args}

    @cached_property
    def _model(self) -> Model:
        """Built on first use, so that `inspect score` needs neither its weights nor its key."""
        return get_model(self.model_name, memoize=False, **self._arguments)

    @cached_property
    def wrapped(self) -> ModelAPI:
        return self._model.api

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Inspect's bridges shape a request by its provider's class, so `isinstance` sees the wrapped one."""
        is_in_use = "wrapped" in vars(self) or current_attempt.get() is not None
        return self.wrapped.__class__ if is_in_use and "_arguments" in vars(self) else type(self)

    def __getattr__(self, name: str) -> Any:
        """What the wrapped provider's class adds, such as OpenAI's `service_tier`."""
        if name.startswith("_") or "wrapped" not in vars(self):
            raise AttributeError(name)
        return getattr(self.wrapped, name)

    async def check(self, probe: ProbeFile) -> None:
        if not self.model_name.startswith("probed/"):
            probe.check_observes()
        await self._observer.open(probe)

    async def generate_watched(
        self, request: GenerateRequest, watches: list[Watch]
    ) -> tuple[Generated, dict[str, Trace]]:
        return await self.wrapped.generate(*request), {}

    async def prepare(self, watches: Sequence[Watch]) -> None:
        for watch in watches:
            await self.check(watch.probe)

    async def read(self, turn: Turn, watches: Sequence[Watch]) -> dict[str, Trace]:
        return await self._observer.read(turn, watches)

    def connection_key(self) -> str:
        return f"{type(self.wrapped).__name__}:{self.wrapped.connection_key()}"

    def canonical_name(self) -> str:
        """The name under which Inspect finds the wrapped model's prices, which a user may have set."""
        canonical, info = self.wrapped.canonical_name(), get_model_info(self._model)
        return canonical if info is None or info == get_model_info(canonical) else self.model_name

    def served_model_usage(self, output: ModelOutput) -> list[ServedModelUsage] | None:
        """Price a call as the wrapped model's, even where its price was set under that name alone."""
        own = [ServedModelUsage(model=self.model_name, usage=output.usage)] if output.usage else None
        return self.wrapped.served_model_usage(output) or own

    def supports_remote_mcp(self) -> bool:
        """A provider runs a remote server's tools itself, before any gate could see the call."""
        is_gated = any(monitor.gate for monitor in current_monitors.get())
        return self.wrapped.supports_remote_mcp() and not is_gated

    async def aclose(self) -> None:
        if "wrapped" in vars(self):
            await self.wrapped.aclose()

    def close(self) -> None:
        if "wrapped" in vars(self):
            self.wrapped.close()


# Retries, limits, token counts and whatever a later Inspect adds are all the wrapped provider's.
for _name, _method in vars(ModelAPI).items():
    if inspect.isfunction(_method) and not _name.startswith("_") and getattr(ObservedAPI, _name) is _method:
        setattr(ObservedAPI, _name, property(attrgetter(f"wrapped.{_name}")))
