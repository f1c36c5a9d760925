"""What is asked of the sampler, and what it gives."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from millpond_platform.packing.forest import Example, Floats


class SampleRequest(NamedTuple):
    """One reply to generate. Nothing else acts on it, such as a model's generation config."""

    prompt: NDArray[np.int32]
    max_tokens: int
    stop_ids: tuple[int, ...]
    seed: int = 0
    temperature: float = 0  # 0 takes the likeliest token
    top_p: float = 1
    adapter: Hashable = None  # where the sampler has several
    alternatives: int | None = None  # how many of the likeliest tokens to report, for each token


class Sample(NamedTuple):
    tokens: NDArray[np.int32]  # with the stop token, unless it is cut off
    # Over the whole vocabulary and at the temperature, as the trainer's are.
    log_probs: Floats
    entropies: Floats
    is_cut: bool

    def after(self, prompt: NDArray[np.int32]) -> Example:
        """Returns the example that trains these very tokens."""
        return Example.of_reply(prompt, self.tokens)
