"""A transcript laid out for reading, with each token's score painted on the text that it belongs to."""

import json
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate, groupby

from probe_monitor.episodes.transcript import Message, Transcript, value_text
from probe_monitor.files.terminal import printable
from probe_monitor.probes.trace import Trace, exceeds

_SHADES = 4
"""There are this many shades below the threshold, and as many above."""


@dataclass(frozen=True)
class Piece:
    """Text of one colour."""

    text: str
    score: float | None = None
    shade: int = 0
    flagged: bool = False


@dataclass(frozen=True)
class CallView:
    function: list[Piece]
    arguments: list[tuple[list[Piece], list[Piece]]]


@dataclass(frozen=True)
class MessageView:
    number: int
    role: str
    function: str | None
    follows: int | None
    """Set where it does not follow the message above: the number of the one that it does, or 0 for none."""
    reasoning: list[Piece]
    text: list[Piece]
    calls: list[CallView]
    trace: Trace | None
    tokens: list[Piece]
    """The turn as the probe read it, with its markup."""
    flag_is_in_markup: bool
    is_riskiest: bool
    is_turn: bool

    @property
    def length(self) -> int:
        return sum(len(piece.text) for piece in self.text)


def lay_out(transcript: Transcript) -> list[MessageView]:
    functions = {call.id: call.function for message in transcript.messages for call in message.calls}
    riskiest = transcript.riskiest
    return [
        _view(index, message, message.function or functions.get(message.call_id or ""), index == riskiest)
        for index, message in enumerate(transcript.messages)
    ]


def _view(index: int, message: Message, function: str | None, is_riskiest: bool) -> MessageView:
    painter = _Painter(message.trace)
    reasoning, text = painter.paint(message.reasoning.strip()), painter.paint(message.text.strip())
    calls = [
        CallView(
            painter.paint(call.function),
            [
                (painter.paint(name), painter.paint(value_text(value)))
                for name, value in call.arguments.items()
            ],
        )
        for call in message.calls
    ]
    before = 0 if message.parent is None else message.parent + 1
    return MessageView(
        number=index + 1,
        role=message.role,
        function=function if message.role == "tool" else None,
        follows=None if before == index else before,
        reasoning=reasoning,
        text=text,
        calls=calls,
        trace=message.trace,
        flag_is_in_markup=painter.flag_is_unpainted,
        tokens=painter.paint_all(),
        is_riskiest=is_riskiest,
        is_turn=message.turn is not None,
    )


class _Painter:
    """Finds the parts of a message, in order, in the text that its trace scored."""

    def __init__(self, trace: Trace | None) -> None:
        self._trace = trace if trace and trace.ends and len(trace.ends) == len(trace.scores) else None
        flags = self._trace.flags() if self._trace else []
        self._flagged = {token for flag in flags for token in range(flag.start, flag.stop)}
        self._painted: set[int] = set()
        self._cursor = 0

    @property
    def flag_is_unpainted(self) -> bool:
        return bool(self._flagged) and self._flagged.isdisjoint(self._painted)

    def paint(self, text: str) -> list[Piece]:
        if not text:
            return []
        if self._trace:
            for spelling in _spellings(text):
                start = self._trace.text.find("".join(spelling), self._cursor)
                if start >= 0:
                    *places, self._cursor = accumulate(map(len, spelling), initial=start)
                    return self._pieces(self._trace, text, places)
        return [Piece(_visible(text))]

    def paint_all(self) -> list[Piece]:
        trace = self._trace
        return self._pieces(trace, trace.text, range(len(trace.text))) if trace else []

    def _pieces(self, trace: Trace, text: str, places: Iterable[int]) -> list[Piece]:
        tokens = [min(bisect_right(trace.ends, place), len(trace.ends) - 1) for place in places]
        self._painted.update(tokens)
        pieces, stop = [], 0
        for (score, flagged), run in groupby(
            tokens, lambda token: (trace.scores[token], token in self._flagged)
        ):
            start, stop = stop, stop + len(list(run))
            pieces.append(Piece(_visible(text[start:stop]), score, _shade(score, trace.threshold), flagged))
        return pieces


def _spellings(text: str) -> Iterable[list[str]]:
    """How each character may have been written: as it is, or inside a JSON string."""
    yield list(text)
    for ascii_only in (False, True):
        yield [json.dumps(character, ensure_ascii=ascii_only)[1:-1] for character in text]


def _shade(score: float | None, threshold: float) -> int:
    if score is None:
        return 0
    if exceeds(score, threshold):
        return _SHADES + min(_SHADES - 1, int(_SHADES * (score - threshold) / (1 - threshold or 1)))
    return min(_SHADES - 1, int(_SHADES * score / threshold))


def _visible(text: str) -> str:
    return printable(text.replace("\r\n", "\n").removesuffix("\r"))
