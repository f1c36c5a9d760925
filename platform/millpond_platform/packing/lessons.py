"""What a model that teaches itself is shown of a row. It is stored apart from the row's task."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Lesson(NamedTuple):
    prompt: NDArray[np.int32]  # the teacher's, which the student never sees
    answer: NDArray[np.int32]  # the reply as SFT would train it, for the held-out loss
    advice_at: int = 0  # where in the prompt SDPO's advice goes
    advice_room: int = 0  # the most tokens of that advice. The other methods have none

    @property
    def length(self) -> int:
        """Returns the most tokens that the teacher reads before a reply."""
        return len(self.prompt) + self.advice_room

    def to_bytes(self) -> bytes:
        sizes = [len(self.prompt), self.advice_at, self.advice_room]
        return np.concatenate([sizes, self.prompt, self.answer]).astype("<i4").tobytes()

    @classmethod
    def from_bytes(cls, content: bytes) -> "Lesson":
        numbers = np.frombuffer(content, "<i4")
        size, advice_at, advice_room = numbers[:3].tolist()
        return cls(numbers[3 : 3 + size], numbers[3 + size :], advice_at, advice_room)
