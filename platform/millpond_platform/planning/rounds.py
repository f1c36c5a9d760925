"""Bounds what a run asks of the sampler at once, and the cache that this could use."""

from collections.abc import Collection
from typing import NamedTuple

from millpond_platform.models.shape import ModelShape
from millpond_platform.packing.cache_shapes import MAX_REPLIES, CacheShapes
from millpond_platform.packing.fast_paths import FastPath
from millpond_platform.runs.evaluation import MIN_ROOM
from millpond_platform.spec.execution import Execution
from millpond_platform.spec.plan import Plan
from millpond_platform.spec.run_options import RunOptions


class Round(NamedTuple):
    """A call to the sampler, or one worker's part of it."""

    prompts: int
    members: int  # the replies to each prompt
    prompt_tokens: int  # of the longest
    room: int  # the most tokens in a reply

    def of_a_worker(self, execution: Execution) -> "Round":
        workers = dividing_workers(execution)
        if self.prompts < workers:
            return self._replace(members=-(-self.members // workers))
        return self._replace(prompts=-(-self.prompts // workers))

    @property
    def replies(self) -> int:
        return self.prompts * self.members

    def shares_keys(self, shape: ModelShape, fast_paths: Collection[FastPath]) -> bool:
        """Says whether it is decoded on the shared cache, or else on the plain path."""
        longest = self.prompt_tokens + self.room - 1
        can_share = FastPath.FOREST in fast_paths and not shape.shared_keys_obstacle
        return can_share and longest <= (shape.fixed_rope_length or longest)

    def cache_tokens(self, replies: int, device: str, *, shares_keys: bool) -> int:
        """Returns the tokens that so many of its replies may hold, with a stem if they share."""
        if not shares_keys:
            return replies * (self.prompt_tokens + self.room)
        count, prompts = CacheShapes(device).count, -(-replies // self.members)
        slots = count(prompts) + (prompts > 1)
        return slots * count(self.prompt_tokens) + count(replies) * self.room

    def most_together(self, device: str) -> int:
        return min(self.replies, MAX_REPLIES[device])


def dividing_workers(execution: Execution) -> int:
    """Counts the workers that share out the replies. Under ZeRO 3 each generates them all."""
    return execution.workers if execution.zero < 3 else 1


def _prompts_in_a_rollout(plan: Plan, options: RunOptions) -> int:
    """A qualification has the memory of the run that it stands for, or more."""
    in_a_step = min(plan.optimizer.rows_per_step, plan.schedule.rows_seen)
    return max(in_a_step, min(options.qualify_groups or 0, plan.train.rows))


def rounds_of(plan: Plan, options: RunOptions, execution: Execution) -> list[Round]:
    """Returns the largest rollout and the round of held-out replies, if the run has them."""
    rounds, longest = [], plan.held_out.longest_example
    if plan.samples:
        prompts, members = _prompts_in_a_rollout(plan, options), plan.method_options.group_size
        rounds.append(Round(prompts, members, plan.train.longest_example, plan.reply_room))
    if asked := min(options.samples, plan.held_out.rows):
        # A reply has twice the room of the expected one, which is part of the example.
        room = plan.reply_room or options.reply_limit or max(MIN_ROOM, longest)
        rounds.append(Round(asked, 1, longest, room))
    return [one.of_a_worker(execution) for one in rounds]


def least_cache(plan: Plan, options: RunOptions, execution: Execution) -> int:
    """Returns the tokens of the longest reply and its prompt. No budget cuts a reply short."""
    rounds = rounds_of(plan, options, execution)
    return max(
        (one.cache_tokens(1, execution.device, shares_keys=True) for one in rounds), default=0
    )
