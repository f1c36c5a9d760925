"""What a distillation measures between a student's and a teacher's next-token distributions."""

from typing import NamedTuple

# Rows of logits that are in fp32 at a time. A divergence and its gradient make about ten of each.
DIVERGENCE_ROWS = {"cpu": 8, "cuda": 256}


class Divergence(NamedTuple):
    alpha: float  # 0 is KL(teacher, student), 1 the reverse, and between them a Jensen-Shannon one
    top_k: int = 0  # if set, all other tokens count as one
    is_students_top: bool = False  # or else the teacher's
    cap: float = 0  # if set, the most that one token of the vocabulary adds
    temperature: float = 1  # of both distributions
