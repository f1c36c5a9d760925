"""What to try after running out of memory."""

from millpond_platform.runs.execution import Execution
from millpond_platform.runs.fast_paths import FastPath
from millpond_platform.runs.folder import Run


def leaner(run: Run) -> Execution:
    """Half the token budget. No budget cuts an example, so under the longest, keep less of it."""
    execution = run.execution
    budget = max(1, execution.token_budget // 2)
    may_recompute = run.settings.activation_checkpointing is None
    recomputes = execution.activation_checkpointing or (
        may_recompute and budget < run.plan.train.longest_example
    )
    if recomputes:  # a stem is held whole, whatever the budget
        execution = execution.without([FastPath.SHARED_STEM])
    return execution.model_copy(
        update={"token_budget": budget, "activation_checkpointing": recomputes}
    )
