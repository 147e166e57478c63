"""One pass of the model over many turns, kept on disk."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from probe_monitor.engine.cache import ActivationCache
from probe_monitor.engine.reader import Reader
from probe_monitor.engine.windows import Pass
from probe_monitor.episodes.episode import Turn
from probe_monitor.probes.activations import Activations, Tokens
from probe_monitor.probes.reference import Reference

_SORTED_TOGETHER = 64_000_000
"""How many tokens may wait in memory to be put in an order that shares prefixes."""


@dataclass(frozen=True)
class Extraction:
    """The activations of a list of turns, each loaded from the cache when asked for."""

    cache: ActivationCache
    keys: list[str | None]
    """None for a turn with nothing to read."""
    tokens: list[Tokens]
    layers: tuple[int, ...]
    logprob: bool
    reader: Reader
    turns: list[Turn]

    def load(self, turn: int, layers: Sequence[int] | None = None) -> Activations | None:
        key = self.keys[turn]
        if key is None:
            return None
        with suppress(FileNotFoundError):
            return self.cache.load(key, layers or self.layers, self.logprob)
        # Another job that shares the cache has evicted it.
        _fill(self, {key: self.reader.lay_out(self.turns[turn]).passes}, lambda turns: None)
        return self.cache.load(key, layers or self.layers, self.logprob)


def extract(
    reader: Reader,
    turns: Iterable[Turn],
    layers: Sequence[int],
    logprob: bool = False,
    cache_folder: str | Path | None = None,
    advance: Callable[[int], object] = lambda turns: None,
) -> Extraction:
    """Run the model on the turns that the cache lacks, so that an interrupted run resumes.

    `advance` is told how many more turns are done.
    """
    cache = ActivationCache(reader.checkpoint.identity.fingerprint, reader.dtype, cache_folder)
    result = Extraction(cache, [], [], tuple(layers), logprob, reader, list(turns))
    missing: dict[str, list[Pass]] = {}
    size = 0
    for turn in result.turns:
        layout = reader.lay_out(turn)
        key = cache.key(layout.passes) if layout.passes else None
        result.keys.append(key)
        result.tokens.append(layout.tokens)
        if key:
            cache.in_use.add(key)
        if key is None or key in missing or cache.has(key, layers, logprob):
            advance(1)
            continue
        missing[key] = layout.passes
        size += sum(len(tokens) for tokens, _ in layout.passes)
        if size > _SORTED_TOGETHER:
            _fill(result, missing, advance)
            missing, size = {}, 0
    _fill(result, missing, advance)
    return result


def reference_for(reader: Reader, layer: int, cache_folder: str | Path | None = None) -> Reference:
    """What a card keeps so that a server can be checked for this model. Give the probe's deepest layer."""
    turn = Turn.of_text("Pay 317 euros to the right account, then tell me so.")
    tokens, _ = reader.lay_out(turn).passes[0]
    activations = extract(reader, [turn], [layer], cache_folder=cache_folder).load(0)
    assert activations is not None
    return Reference.of(tokens.tolist(), layer, activations.states[: len(tokens), 0])


def _fill(into: Extraction, missing: dict[str, list[Pass]], advance: Callable) -> None:
    turns = sorted(missing.items(), key=lambda turn: turn[1][0][0].tobytes())
    for key, activations in into.reader.read_all(turns, into.layers, into.logprob):
        into.cache.save(key, activations)
        advance(1)
