"""Which method's reader an evaluation takes."""

import pytest

from millpond_platform.common.data_files import DataPaths
from millpond_platform.common.progress import Observer
from millpond_platform.planning.evaluating import fitted_to_data
from millpond_platform.spec.evaluation_request import EvaluationRequest
from millpond_platform.spec.recipe_input import build_recipe


@pytest.mark.parametrize(
    ("asked", "reader"),
    {"ppo": "grpo", "sdpo": "grpo", "opd": "sft", "opsd": "sft", "sdft": "sft"}.items(),
)
def test_a_method_with_a_teacher_or_a_value_head_is_scored_without_it(asked, reader, sums):
    recipe = build_recipe(None, {"model": "any", "answer_regex": r"\d+"}, print)
    own = recipe.millpond.model_copy(update={"evaluate": EvaluationRequest(method=asked)})
    recipe = recipe.model_copy(update={"millpond": own})
    fitted = fitted_to_data(recipe, DataPaths([sums]), 1 << 20, Observer(), is_reward_model=False)
    assert (fitted.method, fitted.millpond.evaluate.method) == (reader, reader)
