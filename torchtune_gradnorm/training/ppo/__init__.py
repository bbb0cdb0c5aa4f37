"""The parts of the PPO recipe. See docs/ppo.md."""

import functools

from torchtune_gradnorm.training.ppo.loss import PPOObjective
from torchtune_gradnorm.training.ppo.models import (
    PPOCheckpoints,
    load_reward_model,
    load_value_model,
)
from torchtune_gradnorm.training.ppo.prompts import Prompts
from torchtune_gradnorm.training.ppo.rollouts import Rollouts
from torchtune_gradnorm.training.ppo.run import PPORun
from torchtune_gradnorm.training.start import recipe

ppo_recipe = functools.partial(recipe, run_class=PPORun)

__all__ = [
    "PPOCheckpoints",
    "PPOObjective",
    "PPORun",
    "Prompts",
    "Rollouts",
    "load_reward_model",
    "load_value_model",
    "ppo_recipe",
]
