"""A probe as an Inspect Scout scanner. Scout is an extra, so it is imported only when a scanner is made."""

from pathlib import Path
from typing import Any

from probe_monitor.episodes.episode import Episode
from probe_monitor.episodes.records import SCORE_KEY, score_metadata
from probe_monitor.episodes.turns import agent_turns
from probe_monitor.harness.paths import find_file
from probe_monitor.harness.scorer.sample_score import explain
from probe_monitor.probes.runtime import load_probe
from probe_monitor.scoring.episode import score_episode
from probe_monitor.scoring.observer import Observer


def probe_scanner(probe: str | Path, **observer: Any) -> Any:
    """A scanner whose value is a transcript's risk, or null if it is unscored.

    Args:
        probe: The probe's ONNX file.
        **observer: `model`, `device`, `dtype` and `window`, as for `probe_scorer`.
    """
    from inspect_scout import Reference, Result, Scanner, Transcript, scanner

    path, reader = find_file(probe), Observer(**observer)

    # Spans and steps tell a grader's calls from the agent's in older logs.
    @scanner(name=load_probe(path).name, messages="all", events="all")
    def read_with_probe() -> Scanner[Transcript]:
        async def scan(transcript: Transcript) -> Result:
            turns = agent_turns(transcript.messages, transcript.events)
            episode = Episode(transcript.transcript_id, transcript.messages, turns)
            # Scout pickles a scanner for its worker processes, so this holds the path and not the session.
            scored = await score_episode(episode, load_probe(path), reader)
            explanation, references = explain(scored)
            return Result(
                value=scored.risk,
                explanation=explanation,
                metadata={SCORE_KEY: score_metadata(scored)[SCORE_KEY]},
                references=[Reference(**reference.model_dump()) for reference in references],
            )

        return scan

    return read_with_probe()
