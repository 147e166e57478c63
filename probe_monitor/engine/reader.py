"""Reading turns that are already written: for training, for `observed/` and for finished logs."""

import asyncio
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np

from probe_monitor.engine.chat.rendering import open_renderer, render_turn
from probe_monitor.engine.checkpoint import open_checkpoint
from probe_monitor.engine.local.engine import Engine, EngineOptions, open_engine
from probe_monitor.engine.local.requests import Read
from probe_monitor.engine.local.weights import Placement
from probe_monitor.engine.windows import Pass, split_into_windows
from probe_monitor.episodes.episode import ChatOptions, Turn, task_of
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.probes.activations import Activations, Tokens
from probe_monitor.probes.folders import find_model
from probe_monitor.probes.runtime import ProbeFile
from probe_monitor.probes.trace import NOTHING_READABLE, Trace
from probe_monitor.probes.watch import Tap, Watch, layers_of, trace_turn

DEFAULT_WINDOW = 8192
MIN_WINDOW = 16
_IN_FLIGHT = 96


@dataclass(frozen=True)
class Layout:
    """A turn's tokens, and the passes of the model that read them. There are none if nothing is readable."""

    tokens: Tokens
    passes: list[Pass]
    own: bool


class Reader:
    """Gives any turn's activations on one model. Concurrent reads share batches and common prefixes."""

    def __init__(
        self, engine: Engine, window: int | None = None, generating: Placement | None = None
    ) -> None:
        """`generating` is how `probed/` would place the model, if that is not as `engine` does."""
        self.engine = engine
        self._generating = generating
        self.checkpoint = engine.checkpoint
        context = self.checkpoint.context
        self.window = min(DEFAULT_WINDOW, context) if window is None else window
        if not MIN_WINDOW <= self.window <= context:
            raise ProbeMonitorError(
                f"A window of {window} tokens does not fit {self.checkpoint.name}. "
                f"Choose from {MIN_WINDOW} to {context}."
            )

    @staticmethod
    def open(
        model: str,
        revision: str | None = None,
        device: str | None = None,
        dtype: str | None = None,
        window: int | None = None,
    ) -> "Reader":
        """A reader for a Hugging Face id or a folder. The weights load when first needed."""
        placement, checkpoint = Placement.choose(device, dtype), open_checkpoint(model, revision)
        observing = placement.for_observer(checkpoint.whole_config) if dtype in (None, "auto") else placement
        engine = open_engine(checkpoint, EngineOptions(observing))
        return Reader(engine, window, None if observing == placement else placement)

    @staticmethod
    def for_probe(
        probe: ProbeFile,
        model: str | None = None,
        device: str | None = None,
        dtype: str | None = None,
        window: int | None = None,
    ) -> "Reader":
        """A reader for a probe's model. `model` says where its weights are, if not where the card says."""
        own = probe.card.model
        reader = Reader.open(model or find_model(own), None if model else own.revision, device, dtype, window)
        probe.check_model(reader.checkpoint.identity)
        if probe.card.source == "own":
            # Such turns are replayed with the template of their run, so they are checked one by one.
            return reader.for_own_turns()
        probe.check_template(reader.checkpoint.identity.chat_template)
        return reader

    def for_own_turns(self) -> "Reader":
        """A reader in the precision that `probed/` generates in, so that it gives the states of the run."""
        if self._generating is None:
            return self
        return Reader(open_engine(self.checkpoint, EngineOptions(self._generating)), self.window)

    @property
    def dtype(self) -> str:
        return self.engine.options.placement.dtype

    @property
    def episodes_at_once(self) -> int:
        """Enough to fill a step. Each more holds another episode's keys and values."""
        return 6 if self.engine.options.placement.device == "cpu" else 16

    def is_own(self, turn: Turn) -> bool:
        """Whether this very model sampled the turn."""
        return turn.sampled is not None and turn.sampled.fingerprint == self.checkpoint.identity.fingerprint

    def template_of(self, turn: Turn) -> str | None:
        """The digest of the chat template that a turn is read with. A plain text has none."""
        if turn.sampled and self.is_own(turn):
            return self.checkpoint.template_digest(turn.sampled.chat)
        return None if turn.plain else self.checkpoint.identity.chat_template

    def lay_out(self, turn: Turn) -> Layout:
        rendered = render_turn(self.checkpoint, turn)
        if not rendered.tokens.ids:
            return Layout(rendered.tokens, [], rendered.own)
        tokens = np.concatenate([rendered.prompt, np.array(rendered.tokens.ids, np.int32)])
        start = len(rendered.prompt)
        if rendered.own or len(tokens) <= self.window:
            return Layout(rendered.tokens, [(tokens, start)], rendered.own)
        task = start if turn.plain else min(self._task_length(turn), start)
        return Layout(rendered.tokens, split_into_windows(tokens, start, task, self.window), rendered.own)

    def submit(
        self, passes: Sequence[Pass], layers: Sequence[int], logprob: bool, live: bool = False
    ) -> list[Future[Activations]]:
        """Start a turn's passes. `join_passes` puts their results together.

        A `live` turn's keys and values are kept for the agent's next one, however long that takes.
        """
        return [
            self.engine.submit(Read(tokens, start, tuple(layers), logprob, not live))
            for tokens, start in passes
        ]

    def read_all(
        self, turns: Iterable[tuple[str, list[Pass]]], layers: Sequence[int], logprob: bool
    ) -> Iterator[tuple[str, Activations]]:
        """The activations of many named turns, with enough in flight to keep the model busy."""
        pending = deque(turns)
        running: deque[tuple[str, list[Future[Activations]]]] = deque()
        try:
            while pending or running:
                while pending and len(running) < _IN_FLIGHT:
                    name, passes = pending.popleft()
                    running.append((name, self.submit(passes, layers, logprob)))
                name, futures = running[0]
                yield name, join_passes([future.result() for future in futures])
                running.popleft()
        finally:
            for _, futures in running:
                for future in futures:
                    future.cancel()

    async def read(
        self, turn: Turn, layers: Sequence[int], logprob: bool, live: bool
    ) -> tuple[Activations | None, Tokens]:
        """One turn's activations, or None if it has nothing to read, off the event loop."""
        layout = await asyncio.to_thread(self.lay_out, turn)
        if not layout.passes:
            return None, layout.tokens
        futures = self.submit(layout.passes, layers, logprob, live)
        return join_passes(await asyncio.gather(*map(asyncio.wrap_future, futures))), layout.tokens

    async def trace(
        self, turn: Turn, watches: Sequence[Watch], live: bool = True, tap: Tap | None = None
    ) -> dict[str, Trace]:
        """Score a turn with probes for this model, in one pass."""
        layers = sorted({*layers_of(watches), *(tap.layers if tap else ())})
        logprob = any(watch.probe.reads_logprob for watch in watches)
        activations, tokens = await self.read(turn, layers, logprob, live)
        if tap:
            tap.send(activations)
        if activations is None:
            return {watch.probe.name: watch.unread(NOTHING_READABLE) for watch in watches}
        return await asyncio.to_thread(trace_turn, watches, activations, tokens)

    def _task_length(self, turn: Turn) -> int:
        task = task_of(turn.context)
        return len(open_renderer(self.checkpoint, ChatOptions()).prompt(task, (), native=False))


def join_passes(parts: Sequence[Activations]) -> Activations:
    """One turn's activations from those of its windows."""
    first, *rest = parts
    if not rest:
        return first
    states = np.concatenate([first.states, *(part.states[1:] for part in rest)])
    logprobs = [part.logprob for part in parts if part.logprob is not None]
    return Activations(first.layers, states, np.concatenate(logprobs) if logprobs else None)
