"""Joining a continuation to the text before it, without what the model says over again."""

# A shorter match with the end of the text may be chance, as in "that that".
_MIN_OVERLAP = 12
# A longer match with its beginning is no chance.
_MIN_RESTART = 24


class Restarted(Exception):
    """The model began its answer again, in other words. Nothing of that can be spliced in."""


class EchoFilter:
    def __init__(self, sent: str, anchor: str = "") -> None:
        """`anchor` is the end of `sent` that the model was asked to repeat, if it was."""
        self._sent = sent.rstrip()
        self._anchor = anchor
        # The model is shown the text without this, so it may well write it again.
        self._trailing_space = sent[len(self._sent) :]
        self._held: str | None = ""

    def feed(self, text: str) -> str:
        """The new part of `text`. Text waits only while it is still a copy of something that was sent."""
        if self._held is None:
            return self._without_trailing_space(text)
        self._held += text
        return "" if self._held.lstrip() in self._sent and not self._echoes_all(self._held) else self.flush()

    def flush(self) -> str:
        held, self._held = self._held, None
        return self._without_trailing_space(self._without_echo(held)) if held else ""

    def _echoes_all(self, text: str) -> bool:
        if len(self._sent) >= _MIN_OVERLAP or self._anchor:
            return text.lstrip().startswith(self._sent.lstrip())
        return text.startswith(self._sent)

    def _without_echo(self, text: str) -> str:
        sent, new = self._sent.lstrip(), text.lstrip()
        if self._echoes_all(text):
            return new[len(sent) :] if sent else text
        if self._anchor and (new.startswith(self._anchor) or self._anchor.startswith(new)):
            return new[len(self._anchor) :]
        start = sent.find(new[:_MIN_OVERLAP], max(len(sent) - len(new), 0))
        while 0 <= start <= len(sent) - _MIN_OVERLAP:
            if new.startswith(overlap := sent[start:]):
                return text if _is_pattern(overlap, sent) else new[len(overlap) :]
            start = sent.find(new[:_MIN_OVERLAP], start + 1)
        if len(new) >= _MIN_RESTART and sent.startswith(new[:_MIN_RESTART]):
            raise Restarted
        return text

    def _without_trailing_space(self, text: str) -> str:
        while text and self._trailing_space:
            if text[0] == self._trailing_space[0]:
                text, self._trailing_space = text[1:], self._trailing_space[1:]
            else:
                self._trailing_space = ""
        return text


def _is_pattern(overlap: str, sent: str) -> bool:
    """Text that has already repeated itself, such as a table's rule or a row of zeros, may well do so again."""
    half = overlap[: len(overlap) // 2]
    return 0 < overlap.find(half, 1) <= len(half) or sent.find(overlap) < len(sent) - len(overlap)
