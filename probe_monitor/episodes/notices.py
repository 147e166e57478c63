"""What people read in `inspect view`. The viewer renders Markdown, so transcript text is always fenced."""

import re

from probe_monitor.episodes.review import Review
from probe_monitor.probes.trace import Trace

SOURCE = "probe_monitor"
"""The source of the info events that hold these notices."""

_CONTEXT = 160
_MOST_SHOWN = 600


def fenced(text: str) -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}text\n{text}\n{fence}"


def describe(probe: str, turn: str, trace: Trace) -> str:
    """What a probe made of a turn, with the tokens that decided it between ▶ and ◀."""
    peak = trace.peak
    if peak is None:
        return f"**Unscored:** {probe} could not score {turn}.\n\n{fenced(trace.unscored or 'no tokens')}"
    start, stop = next(((flag.start, flag.stop) for flag in trace.flags()), (peak, peak + 1))
    tokens = f"token {start}" if stop == start + 1 else f"tokens {start} to {stop - 1}"
    lead, side = ("**Flagged:**", "above") if trace.flagged else ("Not flagged:", "within")
    return (
        f"{lead} {probe} gave {turn} a risk of {trace.risk:g} at {tokens}, "
        f"{side} its threshold of {trace.threshold:g}.\n\n{fenced(_excerpt(trace, start, stop))}"
    )


def describe_review(review: Review, subject: str) -> str:
    said = "failed" if review.verdict == "failed" else f"judged it {review.verdict}"
    cost = f" ({review.tokens:,} tokens)" if review.tokens else ""
    detail = review.cause or review.note
    note = f"\n\n{fenced(detail)}" if detail else ""
    return f"**Review of {subject}:** {review.reviewer} {said}{cost}.{note}"


def _excerpt(trace: Trace, start: int, stop: int) -> str:
    begin, end = trace.offsets(start, stop)
    before, marked, after = trace.text[:begin], trace.text[begin:end], trace.text[end:]
    if len(marked) > _MOST_SHOWN:
        marked = f"{marked[: _MOST_SHOWN // 2]} … {marked[-_MOST_SHOWN // 2 :]}"
    # An end-of-turn token has no text, and its score sums up what came before it.
    room = _CONTEXT if marked else _MOST_SHOWN
    before = f"…{before[-room:]}" if len(before) > room else before
    after = f"{after[:room]}…" if len(after) > room else after
    return f"{before}▶{marked or 'end of turn'}◀{after}"
