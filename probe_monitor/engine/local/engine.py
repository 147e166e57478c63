"""The loop that serves every request for one loaded model."""

import atexit
import json
import queue
import threading
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import torch

from probe_monitor.engine.checkpoint import Checkpoint
from probe_monitor.engine.local.generation import Generation, advance
from probe_monitor.engine.local.kv import Pool
from probe_monitor.engine.local.requests import Chunk, Request
from probe_monitor.engine.local.runner import Runner
from probe_monitor.engine.local.scheduler import Scheduler
from probe_monitor.engine.local.weights import Placement, default_kv_bytes, load_model
from probe_monitor.engine.once import loading


@dataclass(frozen=True)
class EngineOptions:
    """How a model is loaded and scheduled."""

    placement: Placement = field(default_factory=Placement.choose)
    kv_bytes: int | None = None
    step_tokens: int | None = None
    max_running: int = 256
    loader: dict[str, Any] = field(default_factory=dict)
    """Passed on to `from_pretrained`."""


class Engine:
    """Owns a model and the thread that runs it. The weights load with the first request."""

    def __init__(self, checkpoint: Checkpoint, options: EngineOptions) -> None:
        self.checkpoint = checkpoint
        self.options = options
        self.computed_tokens = 0
        """How many positions have been run, as opposed to reused."""
        self.runner: Runner | None = None
        self.scheduler: Scheduler | None = None
        self._inbox: queue.SimpleQueue[Request | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="probe-monitor-engine", daemon=True)
        self._thread.start()
        # Python aborts if it exits while a daemon thread is inside torch.
        atexit.register(self._close)

    def submit(self, request: Request) -> Future[Any]:
        self._inbox.put(request)
        return request.future

    def _close(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    def _serve(self) -> None:
        busy = False
        while True:
            arrived = [] if busy else [self._inbox.get()]
            while not self._inbox.empty():
                arrived.append(self._inbox.get())
            requests = [request for request in arrived if request is not None]
            if len(requests) < len(arrived):
                return
            try:
                busy = self._step(requests)
            except Exception as error:
                # No single request is to blame, and none may be left waiting.
                for request in requests + (self.scheduler.requests if self.scheduler else []):
                    request.fail(error)
                busy = False

    def _step(self, arrived: list[Request]) -> bool:
        if self.runner is None or self.scheduler is None:
            self.runner, self.scheduler = self._load()
        for request in arrived:
            self.scheduler.add(request)
        with torch.inference_mode():
            batches = defaultdict(list)
            for index, chunk in enumerate(self.scheduler.plan()):
                batches[chunk.slot.depth if self.runner.packed else index].append(chunk)
            for batch in batches.values():
                self._run(self.runner, batch)
        return bool(batches)

    def _run(self, runner: Runner, chunks: Sequence[Chunk]) -> None:
        try:
            outputs = runner.run(chunks)
        except Exception as error:
            if len(chunks) == 1:
                chunks[0].request.fail(error)
                return
            outputs = None
        if outputs is None:
            # Halving finds a request at fault, and gets under a memory limit. It runs outside the
            # `except`, whose traceback would keep the failed pass's tensors alive.
            self._run(runner, chunks[: len(chunks) // 2])
            self._run(runner, chunks[len(chunks) // 2 :])
            return
        self.computed_tokens += sum(chunk.stop - chunk.start for chunk in chunks)
        generations = []
        for chunk, (states, logits) in zip(chunks, outputs, strict=True):
            if len(states):
                chunk.request.absorb(states, logits)
                if isinstance(chunk.request, Generation):
                    generations.append(chunk.request)
        advance(generations, runner.drafts)

    def _load(self) -> tuple[Runner, Scheduler]:
        options = self.options
        with loading():
            model = load_model(self.checkpoint, options.placement, options.loader)
        step_tokens = options.step_tokens or (512 if model.device.type == "cpu" else 4096)
        runner = Runner(model)
        pool = Pool(options.kv_bytes or default_kv_bytes(model), runner.bytes_per_token_layer, runner.packed)
        return runner, Scheduler(pool, runner.n_layers, step_tokens, options.max_running)


_engines: dict[tuple[Checkpoint, str], Engine] = {}
_lock = threading.Lock()


def open_engine(checkpoint: Checkpoint, options: EngineOptions | None = None) -> Engine:
    """The process's one engine for these weights and options."""
    options = options or EngineOptions()
    key = checkpoint, json.dumps(vars(options), default=repr, sort_keys=True)
    with _lock:
        if key not in _engines:
            _engines[key] = Engine(checkpoint, options)
        return _engines[key]
