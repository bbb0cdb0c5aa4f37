"""Proximal policy optimization of a policy and a value model against a reward model."""

from torch import nn
from torchtune.training import disable_dropout

from torchtune_gradnorm.training import Trainer, full_weights, load_frozen_model, load_model
from torchtune_gradnorm.training.ppo import (
    PPOCheckpoints,
    PPOObjective,
    PPORun,
    Prompts,
    Rollouts,
    load_reward_model,
    load_value_model,
    ppo_recipe,
)


@ppo_recipe
def ppo_full_finetune(run: PPORun) -> None:
    prompts = Prompts(run)
    checkpoints = PPOCheckpoints(run)
    policy = load_model(run, checkpoints.load(), key="policy_model")
    value = load_value_model(run, checkpoints.load_value())
    reference = load_frozen_model(run, "policy_model", "ref_policy_checkpointer")
    reward = load_reward_model(run)
    model = nn.ModuleDict({"policy": policy, "value": value})
    disable_dropout(model)  # A step must see the probabilities that the rollout saw.

    rollouts = Rollouts(run, prompts, policy, value, reference, reward)
    trainer = Trainer(run, model, prompts, PPOObjective(run, policy, value))
    for epoch in run.epochs(prompts.steps_per_epoch):
        for step in prompts.steps(epoch):
            batches = rollouts.micro_batches(step, at_least_two=trainer.monitor.wants_micro_batches)
            run.log(trainer.train_step(batches))
        checkpoints.save(epoch, full_weights(run, model), trainer)


if __name__ == "__main__":
    ppo_full_finetune()
