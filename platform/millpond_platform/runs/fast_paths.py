"""The names of the step's fast paths. Each equals transformers + PEFT within rounding."""

from enum import StrEnum


class FastPath(StrEnum):
    FUSED_LORA = "fusedLora"
    CHUNKED_LOSS = "chunkedLoss"
    FOREST = "forest"
