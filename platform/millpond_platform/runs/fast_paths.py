"""The names of the step's fast paths. Each equals transformers + PEFT within rounding."""

from enum import StrEnum


class FastPath(StrEnum):
    FUSED_LORA = "fusedLora"
    CHUNKED_LOSS = "chunkedLoss"
    FOREST = "forest"


# Rows of logits held at a time. With fewer, reading the head's weights becomes the bottleneck.
LOGIT_CHUNK_ROWS = {"cpu": 384, "cuda": 1024}
