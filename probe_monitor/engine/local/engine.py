"""The loop that serves every request for one loaded model."""

import json
import queue
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from logging import getLogger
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

_CPU_OFFLINE_KV_BYTES = 128 << 20


@dataclass(frozen=True)
class EngineOptions:
    """How a model is loaded and scheduled."""

    placement: Placement = field(default_factory=Placement.choose)
    kv_bytes: int | None = None
    step_tokens: int | None = None
    max_running: int = 256
    loader: dict[str, Any] = field(default_factory=dict)
    """Passed on to `from_pretrained`."""


class _Worker:
    """A thread that holds no reference to its engine between jobs, so that an unused engine is freed."""

    def __init__(self) -> None:
        self.stopping = False
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="probe-monitor-engine", daemon=True)
        self._thread.start()

    def start(self, job: Callable[[], None]) -> None:
        self._jobs.put(job)

    def stop(self) -> None:
        self.stopping = True
        self._jobs.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        while job := self._jobs.get():
            job()
            del job


class Engine:
    """Owns a model and the thread that runs it. The weights load with the first request."""

    def __init__(self, checkpoint: Checkpoint, options: EngineOptions) -> None:
        self.checkpoint = checkpoint
        self.options = options
        self.computed_tokens = 0
        """How many positions have been run, as opposed to reused."""
        self.runner: Runner | None = None
        self.scheduler: Scheduler | None = None
        self._inbox: queue.SimpleQueue[Request] = queue.SimpleQueue()
        self._worker = _Worker()
        # This also runs at exit: Python aborts if it exits while a daemon thread is inside torch.
        weakref.finalize(self, self._worker.stop)

    def submit(self, request: Request) -> Future[Any]:
        self._inbox.put(request)
        self._worker.start(self._serve)
        return request.future

    def _serve(self) -> None:
        """Run steps until no request is left."""
        busy = False
        while (busy or not self._inbox.empty()) and not self._worker.stopping:
            arrived = [self._inbox.get() for _ in range(self._inbox.qsize())]
            try:
                busy = self._step(arrived)
            except Exception as error:
                # No single request is to blame, and none may be left waiting.
                for request in arrived + (self.scheduler.requests if self.scheduler else []):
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
        on_cpu = model.device.type == "cpu"
        step_tokens = options.step_tokens or (512 if on_cpu else 4096)
        runner = Runner(model)
        if not runner.packed:
            getLogger(__name__).warning(
                f"{self.checkpoint.name} ({model.config.model_type}) takes the plain path, which is slower: "
                "one request at a time, with nothing reused between turns. Scores are the same. "
                "docs/scaling.md lists the models that take the fast path."
            )
        limit = options.kv_bytes or default_kv_bytes(model)
        offline_limit = _CPU_OFFLINE_KV_BYTES if on_cpu else limit
        pool = Pool(limit, runner.bytes_per_token_layer, runner.packed, offline_limit)
        return runner, Scheduler(pool, runner.n_layers, step_tokens, options.max_running)


_engines: weakref.WeakValueDictionary[tuple[Checkpoint, str], Engine] = weakref.WeakValueDictionary()
_last_opened: deque[Engine] = deque(maxlen=1)
_lock = threading.Lock()


def open_engine(checkpoint: Checkpoint, options: EngineOptions | None = None) -> Engine:
    """The process's one engine for these weights and options.

    An engine is freed when nothing refers to it. The last one opened is kept, so that a series of short
    jobs on one model loads it once.
    """
    options = options or EngineOptions()
    key = checkpoint, json.dumps(vars(options), default=repr, sort_keys=True)
    with _lock:
        engine = _engines[key] = _engines.get(key) or Engine(checkpoint, options)
        _last_opened.append(engine)
        return engine
