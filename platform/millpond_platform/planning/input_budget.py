"""Keeps a run within the budget of input tokens that OpenPond's recipe for PPO gives."""

from millpond_platform.common.errors import RecipeError
from millpond_platform.spec.plan import Plan
from millpond_platform.spec.rollout_recipes import BUDGETS


def require_within_input_budget(plan: Plan) -> None:
    """Whole epochs count exactly. The rest of one counts as if its rows were the longest."""
    if not (budget := plan.dataset.max_input_tokens):
        return
    train, (epochs, rest) = plan.train, divmod(plan.schedule.rows_seen, plan.train.rows)
    once = epochs * train.tokens + min(rest * train.longest_example, train.tokens)
    if (most := once * (plan.method_options.group_size if plan.samples else 1)) > budget:
        raise RecipeError(
            f"The run's prompts may come to {most:,} tokens, and maxInputTokens is {budget:,}. "
            "Raise it, or take fewer steps."
        ).at(f"recipe.{BUDGETS}.maxInputTokens")
