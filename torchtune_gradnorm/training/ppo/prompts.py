"""Which prompts each rollout has, and which of its trajectories each step trains on."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torchtune.data import padded_collate

from torchtune_gradnorm.monitor.reduce.devices import to_device
from torchtune_gradnorm.training.data.loader import Data, chunk
from torchtune_gradnorm.training.ppo.run import PPORun


class Step(NamedTuple):
    """`rollout` counts from the run's start. `picks` are places in its `prompts`."""

    rollout: int
    prompts: Sequence[int]
    picks: Sequence[int]


class Prompts(Data):
    """The config's `tokenizer` and `dataset`. `steps` gives a `Step` for each optimizer step."""

    is_generated = True

    def __init__(self, run: PPORun) -> None:
        super().__init__(run)
        self._ppo, self._rollouts_per_epoch = run.ppo, self.steps_per_epoch
        self.steps_per_epoch *= run.ppo.steps_per_rollout
        self.planned_steps = run.ppo.rollouts * run.ppo.steps_per_rollout
        epochs = run.journal.facts["epochs"] = math.ceil(self.planned_steps / self.steps_per_epoch)
        run.settings = dataclasses.replace(run.settings, epochs=epochs)

    def tokens(self, indices: Sequence[int]) -> Tensor:
        """Padded on the left, so that all responses start at one position."""
        rows = [{"tokens": sample["tokens"]} for sample in self.samples(self.train, indices)]
        padded = padded_collate(
            rows, pad_direction="left", keys_to_pad=["tokens"], padding_idx=self.tokenizer.pad_id
        )
        return to_device(padded["tokens"], self._run.world.device)

    def _all_steps(self, epoch: int) -> list[Any]:
        ppo, first, steps = self._ppo, epoch * self._rollouts_per_epoch, []
        batches = super()._all_steps(epoch)[: self._rollouts_per_epoch]
        for rollout, prompts in zip(range(first, ppo.rollouts), batches, strict=False):
            generator = np.random.default_rng([self._run.seed, rollout])
            for _ in range(ppo.ppo_epochs):
                order = generator.permutation(ppo.batch_size).tolist()
                steps += [
                    Step(rollout, prompts, picks) for picks in chunk(order, ppo.ppo_batch_size)
                ]
        return steps
