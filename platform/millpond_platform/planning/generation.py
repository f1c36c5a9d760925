"""Counts what the sampler computes for one round of replies."""

from bisect import bisect_right
from collections.abc import Sequence
from functools import lru_cache
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from millpond_platform.packing.forest import Floats, shared_lengths
from millpond_platform.planning.load import Load, LoadCounter
from millpond_platform.planning.memory import MemoryModel
from millpond_platform.planning.rounds import Round, dividing_workers
from millpond_platform.spec.plan import Plan

_LENGTH_DEVIATION = 0.6  # in logarithms, among the replies of one round
_MAX_LENGTHS = 512
# Replaying a graph takes this share of the time to dispatch its kernels. A guess until a job has
# run, as is the number of eager passes that capturing a round's graphs takes.
_SHARE_IN_A_GRAPH, _PASSES_TO_CAPTURE = 0.05, 12
_TOUCHES_ON_THE_PLAIN_PATH = 3  # of a cached value, which is copied for every new token


@lru_cache(maxsize=64)
def likely_lengths(mean: float, room: int, count: int) -> Floats:
    """Returns rising lengths with this mean: a log-normal spread, cut off at `room`."""
    count = min(count, _MAX_LENGTHS)
    normal = NormalDist(0, _LENGTH_DEVIATION)
    spread = np.exp([normal.inv_cdf((place + 0.5) / count) for place in range(count)])
    scales = np.geomspace(1 / spread[-1], room / spread[0], 200)
    means = np.clip(scales[:, None] * spread, 1, room).mean(1)
    lengths: Floats = np.clip(np.interp(mean, means, scales) * spread, 1, room)
    return lengths


def likely_replies(plan: Plan, mean: float) -> list[int]:
    """Returns the lengths of a group's replies, or of a step's if each prompt has only one."""
    members = plan.method_options.group_size
    lengths = likely_lengths(
        mean, plan.reply_room, members if members > 1 else plan.replies_per_step
    )
    return [*map(round, lengths)]


class Generation:
    """A round on the slower worker, of `members` replies to each prompt."""

    def __init__(
        self, counter: LoadCounter, prompts: Sequence[NDArray[np.int32]], members: int, room: int
    ) -> None:
        self._counter, execution = counter, counter.execution
        whole = Round(len(prompts), members, max(map(len, prompts)), room)
        self._round = own = whole.of_a_worker(execution)
        self._shares_keys = whole.shares_keys(counter.shape, execution.fast_paths)
        ordered = sorted(prompts, key=lambda prompt: prompt.tobytes())[: own.prompts]
        self._sizes, self._shared = (
            np.array([*map(len, ordered)]),
            np.array(shared_lengths(ordered)),
        )
        self._stem = min(self._shared[1:], default=0)
        memory = MemoryModel.of(counter.plan, counter.shape, execution)
        self._token_bytes = memory.cached_values * execution.value_bytes
        self._together = self._most_together()

    @property
    def together(self) -> int:
        """Counts the replies in a batch, over all workers."""
        return self._together * dividing_workers(self._counter.execution)

    def load(self, lengths: Floats) -> Load:
        """Takes lengths that are typical of the round's replies, however many they are."""
        workers = dividing_workers(self._counter.execution)
        decoding = self.decoding(lengths)
        load = self._prefill() + decoding
        own = decoding.model_copy(update={"sent_bytes": 0})
        return load.model_copy(update={"tokens": load.tokens * workers, "decoding": own})

    def _most_together(self) -> int:
        execution, shares = self._counter.execution, self._shares_keys
        own = self._round._replace(
            prompt_tokens=self._round.prompt_tokens - int(self._stem) * shares
        )
        most = own.most_together(execution.device)
        fitting = bisect_right(
            range(1, most + 1),
            execution.cache_tokens or np.inf,
            key=lambda count: own.cache_tokens(count, execution.device, shares_keys=shares),
        )
        return fitting - fitting % own.members or max(fitting, 1)

    def _prefill(self) -> Load:
        """Each distinct prefix is read once. The plain path reads each prompt, with its padding."""
        sizes = self._sizes if self._shares_keys else np.full_like(self._sizes, self._sizes.max())
        own = sizes - self._shared * self._shares_keys
        passes = max(self._waves, -(-int(own.sum()) // self._counter.execution.token_budget))
        passes = min(passes, len(sizes))
        pairs = (own * (sizes - own / 2)).sum()
        return self._counter.forward(own.sum() / passes, pairs / passes, len(own) / passes) * passes

    def decoding(self, lengths: Floats) -> Load:
        """A batch goes on until its longest reply ends, with fewer rows as the others leave."""
        lengths = np.asarray(lengths) - 1  # a prompt gives the first token
        own, execution, prompt = self._round, self._counter.execution, self._sizes.mean()
        tokens, longest, mean = own.replies * lengths.mean(), lengths.max(), lengths.mean()
        if not tokens:
            return Load()
        own_keys = own.replies * (lengths**2).mean() / 2
        pairs = own_keys + tokens * prompt
        if self._shares_keys:  # others take the places of those that leave
            passes = longest + (self._waves - 1) * mean
            read = own_keys + own.prompts * longest * (prompt - self._stem) + passes * self._stem
        else:  # the prompts of each turn's reading go on as a batch of their own
            turns = -(-(self._sizes - self._stem).sum() // execution.token_budget)
            passes = longest * max(self._waves, min(turns, own.prompts))
            read = pairs * _TOUCHES_ON_THE_PLAIN_PATH
        rows = tokens / passes
        load: Load = self._counter.forward(rows, pairs / passes, rows) * passes
        states = 2 * 4 * tokens * self._counter.shape.state_values  # read and written, in fp32
        load += Load(memory_bytes=read * self._token_bytes + states)
        if execution.device == "cuda" and self._shares_keys and execution.zero < 3:
            eager = min(passes, _PASSES_TO_CAPTURE + passes * _SHARE_IN_A_GRAPH)
            return load.model_copy(update={"layer_passes": eager * self._counter.shape.layers})
        return load

    @property
    def _waves(self) -> int:
        return -(-self._round.replies // self._together)
