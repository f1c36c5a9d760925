"""Tries each fast path on the loaded model, since no list of architectures stays complete."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from millpond_platform.runs.fast_paths import FastPath, usable
from millpond_platform.runs.packing import Example, pack
from millpond_train.step.batch import Batch
from millpond_train.step.loss import Loss
from millpond_train.step.model import StepModel
from millpond_train.step.passes import on_device

# The mean gap between per-token losses that rounding can explain.
_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.15}
# Too small for the examples below, which then get a stem.
_BUDGET_FOR_A_STEM = 20


def drop_wrong_paths(
    model: StepModel,
    forward: Callable[[Batch], Loss],
    device: torch.device,
    agreed: Callable[[str | None], str | None] = lambda fault: fault,
) -> dict[FastPath, str]:
    """Switches off the paths that fail or disagree with the plain model, and gives the reasons."""
    wanted = [path for path in FastPath if path in model.fast_paths]
    if not wanted:
        return {}
    examples = _forking_examples(model.base.get_input_embeddings().num_embeddings)

    @torch.no_grad()
    def losses(paths: list[FastPath]) -> Tensor:
        model.use(paths)
        forest, stems = FastPath.FOREST in paths, FastPath.SHARED_STEM in paths
        budget = _BUDGET_FOR_A_STEM if stems else 1024
        [batches] = pack(examples, budget=budget, forest=forest, stems=stems)
        sent = list(on_device(batches, device))
        ids = torch.cat([batch.targets.ids for batch in sent])
        return torch.cat([forward(batch).per_token for batch in sent])[ids.argsort()]

    expected = losses([])

    def fault(paths: list[FastPath]) -> str | None:
        try:
            gap = (losses(paths) - expected).abs().mean().item()
        except torch.OutOfMemoryError:
            raise  # it may be this worker's alone, and all must come to the same verdict
        except ArithmeticError as error:
            return f"it disagrees with plain torch ({error})"
        except Exception as error:  # a compiler that is missing or fails raises many kinds
            first_line = str(error).strip().partition("\n")[0][:300]
            return f"it cannot run here ({type(error).__name__}: {first_line})"
        if gap <= _TOLERANCE[model.base.dtype]:
            return None
        return f"its losses differ from the plain model's by {gap:.2g} a token"

    dropped: dict[FastPath, str] = {}
    if agreed(fault(wanted)):
        kept: list[FastPath] = []
        for path in wanted:
            if path not in usable([*kept, path]):
                dropped[path] = "it builds on one that is off"
            elif reason := agreed(fault([*kept, path])):
                dropped[path] = reason
            else:
                kept.append(path)
    model.use([path for path in wanted if path not in dropped])
    return dropped


def _forking_examples(vocabulary: int) -> list[Example]:
    """Short branches that fork at several depths. No target repeats, so it names its loss."""
    fresh = iter(np.random.default_rng(0).permutation(min(vocabulary, 1000)).tolist())
    examples = []
    tokens = [next(fresh) for _ in range(4)]
    for shared in (4, 7, 9, 5, 4):
        tokens = tokens[:shared] + [next(fresh) for _ in range(5)]
        examples.append(Example(np.array(tokens, np.int32), np.arange(len(tokens)) >= shared))
    return examples
