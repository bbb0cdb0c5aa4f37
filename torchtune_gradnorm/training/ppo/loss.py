"""The config's PPO loss as sums over a micro-batch, so that a step's means are true ones."""

from typing import Any

import torch
from torch import nn
from torchtune import rlhf

from torchtune_gradnorm.monitor import Mean
from torchtune_gradnorm.training.ppo.rollouts import at_responses
from torchtune_gradnorm.training.ppo.run import PPORun


class PPOObjective:
    """Its metrics have their stock names."""

    def __init__(self, run: PPORun, policy: nn.Module, value: nn.Module) -> None:
        self._loss, self._policy, self._value = run.build("loss"), policy, value
        self._temperature, self._length = run.ppo.temperature, run.ppo.max_generated_tokens

    def __call__(self, batch: Any) -> dict[str, Mean]:
        """`batch` is a `TrajectoryBatch`."""
        old, count = batch.trajectories, batch.tokens
        logits = at_responses(self._policy, batch.inputs, self._length)
        log_probs = rlhf.logits_to_logprobs(
            logits, old.tokens[:, -self._length :], self._temperature
        )
        log_probs = log_probs.masked_fill(~old.is_response, 0)
        values = at_responses(self._value, batch.inputs, self._length).squeeze(-1)
        values = values.masked_fill(~old.has_value, 0)

        # The two terms are means over different counts. An empty mask leaves one of them out.
        arguments = old.log_probs, log_probs, old.advantages, old.values, values, old.returns
        nothing = torch.zeros_like(old.is_response)
        of_policy, policy_loss, _, _, clipped = self._loss(*arguments, old.is_response, nothing)
        of_value, _, value_loss, _, _ = self._loss(*arguments, nothing, old.has_value)
        change = (log_probs.detach() - old.log_probs) * old.is_response
        return {
            "loss": Mean(of_policy * count + of_value * batch.value_weight, count),
            "policy_loss": Mean(policy_loss * count, count),
            "value_loss": Mean(value_loss * batch.value_weight, batch.value_weight),
            "clipfrac": Mean(clipped * count, count),
            "ratios": Mean((change.exp() * old.is_response).sum(), count),
            "approx_policy_kl": Mean(change.square().sum() / 2, count),
        } | {name: Mean(value, 1) for name, value in batch.rollout_metrics.items()}
