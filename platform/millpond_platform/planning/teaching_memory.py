"""Sizes what a distillation holds beside a plain pass."""

from dataclasses import dataclass

from millpond_platform.models.shape import ModelShape
from millpond_platform.packing.divergence import DIVERGENCE_ROWS
from millpond_platform.packing.fast_paths import LOGIT_CHUNK_ROWS
from millpond_platform.runs.evaluation import ROWS_PACKED_TOGETHER
from millpond_platform.spec.plan import Plan

# The fp32 copies of a logit in a divergence and its gradient. A mixture has two KL terms.
_COPIES, _COPIES_IN_A_MIXTURE = 9, 14


def taught_tokens(plan: Plan) -> int:
    """Returns the most reply tokens that a teacher reads at once, in a step or a validation."""
    replies = plan.replies_per_step
    if plan.teacher:
        replies = max(replies, min(plan.held_out.rows, ROWS_PACKED_TOGETHER))
    return replies * plan.reply_room


@dataclass(frozen=True)
class TeachingMemory:
    plan: Plan
    student: ModelShape
    device: str
    value_bytes: int
    zero: int

    @property
    def _teacher(self) -> ModelShape:
        return self.student.teacher or self.student

    @property
    def states(self) -> int:
        """Sizes the table of the teacher's last hidden states. Each worker has all of it."""
        return taught_tokens(self.plan) * self._teacher.head.inputs * self.value_bytes

    @property
    def copied_head(self) -> int:
        """Sizes the copy of a head that has an adapter, is sharded, or is about to be swapped."""
        plan, head = self.plan, self._teacher.head
        if not plan.teacher:
            is_copied = plan.is_full or self.zero == 3 or bool(plan.vocabulary)
            is_copied = is_copied or head.matches(*plan.target_modules)
        elif adapter := plan.teacher.adapter:
            is_copied = head.matches(*adapter.target_modules)
        else:
            is_copied = False
        return head.weights * self.value_bytes if is_copied else 0

    def logits(self, tokens: int, *, is_chunked: bool) -> float:
        """Sizes both sets of logits, the student's gradient, and the divergence between them."""
        own, other = self.student.head, self._teacher.head
        size = self.plan.vocabulary.size if self.plan.vocabulary else own.outputs
        rows = in_fp32 = tokens
        if is_chunked:
            rows = min(tokens, LOGIT_CHUNK_ROWS[self.device])
            in_fp32 = min(tokens, DIVERGENCE_ROWS[self.device])
        copies = _COPIES if self.plan.divergence.alpha in (0, 1) else _COPIES_IN_A_MIXTURE
        copies += 2 * (self.student.caps_logits or self._teacher.caps_logits)
        values = rows * (2 * size + other.outputs) + tokens * (3 * own.inputs + other.inputs)
        return values * self.value_bytes + in_fp32 * size * 4 * copies
