"""From sampled tokens to text, one token at a time."""

from typing import Any

from probe_monitor.probes.activations import Tokens

_MAX_PENDING = 8
"""No character takes this many tokens, so bytes still unfinished by then are invalid."""


class Detokenizer:
    """Keeps the text so far, and where each token ends in it.

    A character whose bytes span several tokens belongs to the last of them.
    """

    def __init__(self, tokenizer: Any, preceding: list[int], opening: str = "") -> None:
        self._tokenizer = tokenizer
        self._settled = preceding
        self._pending: list[int] = []
        self._ends: list[int] = []
        self.ids: list[int] = []
        self.text = opening
        self._opening = len(opening)

    def add(self, token: int, visible: bool = True) -> None:
        """Append a token. One that ends the turn is not `visible`: it takes no room in the text."""
        self.ids.append(token)
        if visible:
            self._pending.append(token)
        self._settle(force=not visible or len(self._pending) >= _MAX_PENDING)
        self._ends.append(len(self.text))

    def find_stop(self, stops: tuple[str, ...], seen: int = 0) -> int | None:
        """Where the first stop string begins, given that none ends within the first `seen` characters."""
        found = [self.text.find(stop, max(seen - len(stop) + 1, self._opening)) for stop in stops]
        return min((index for index in found if index >= 0), default=None)

    def tokens(self) -> Tokens:
        """The finished turn."""
        self._settle(force=True)
        return Tokens(self.ids, self.text, [*self._ends[:-1], len(self.text)] if self.ids else [])

    def _settle(self, force: bool) -> None:
        if not self._pending:
            return
        # A token's text depends on its neighbour: SentencePiece drops the space that starts a text.
        text = self._decode(self._settled + self._pending)
        if force or not text.endswith("\ufffd"):
            self.text += text[len(self._decode(self._settled)) :]
            self._settled, self._pending = self._pending, []

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False)
