"""Training methods. Each says what a token is worth, and leaves the model to an Engine."""

from millpond_platform.methods.distillation import Distillation
from millpond_platform.methods.dpo import Dpo
from millpond_platform.methods.engine import Method
from millpond_platform.methods.grpo import Grpo
from millpond_platform.methods.kto import Kto
from millpond_platform.methods.ppo import Ppo
from millpond_platform.methods.reward_model import RewardModel
from millpond_platform.methods.sft import Sft
from millpond_platform.spec.plan import Plan


def method_of(plan: Plan) -> Method:
    """Returns the method that trains a plan."""
    match plan.method:
        case "sft":
            return Sft()
        case "dpo":
            return Dpo(plan.method_options)
        case "kto":
            return Kto(plan.method_options)
        case "reward_model":
            return RewardModel(plan.method_options)
        case "grpo":
            return Grpo(plan)
        case "ppo":
            return Ppo(plan)
        case "opd" | "opsd" | "sdft" | "sdpo":
            return Distillation(plan)
