"""A PPO run, whose length is given in prompts and whose batches each make several steps."""

import functools
from dataclasses import dataclass, fields
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf

from torchtune_gradnorm.parsing import flag, fraction, is_unset, number, refusal, whole_number
from torchtune_gradnorm.training.config.settings import config_key, parse_keys
from torchtune_gradnorm.training.run import Run

_not_negative = functools.partial(number, least=0)
_zero_or_more = functools.partial(whole_number, least=0)


def _token_ids(key: str, value: Any) -> list[int]:
    return [_zero_or_more(key, id_) for id_ in (value if OmegaConf.is_list(value) else [value])]


@dataclass(frozen=True, kw_only=True)
class PPOSettings:
    """Each field is stock's config key of that name."""

    batch_size: int = config_key(whole_number)
    num_steps: int = config_key(whole_number)
    ppo_epochs: int = config_key(whole_number)
    ppo_batch_size: int = config_key(whole_number)
    gradient_accumulation_steps: int = config_key(whole_number, 1)
    forward_batch_size: int = config_key(whole_number)
    enable_kv_cache: bool = config_key(flag, True)
    max_generated_tokens: int = config_key(whole_number)
    temperature: float = config_key(functools.partial(number, least=1e-5))
    top_k: int | None = config_key(whole_number, None)
    stop_token_ids: list[int] | None = config_key(_token_ids, None)
    min_response_length: int | None = config_key(_zero_or_more, None)
    penalise_no_eos: bool = config_key(flag, False)
    reward_penalty: float = config_key(number, 0.0)
    whiten_rewards: bool = config_key(flag, False)
    kl_coeff: float = config_key(_not_negative)
    gamma: float = config_key(fraction)
    lmbda: float = config_key(fraction)

    def __post_init__(self) -> None:
        if self.num_steps < self.batch_size:
            fix = f"it counts prompts, so make it at least batch_size={self.batch_size}."
            raise refusal("num_steps", self.num_steps, fix)
        for part, whole in (
            ("forward_batch_size", "batch_size"),
            ("ppo_batch_size", "batch_size"),
            ("gradient_accumulation_steps", "ppo_batch_size"),
        ):
            if getattr(self, whole) % getattr(self, part):
                fix = f"use a divisor of {whole}={getattr(self, whole)}."
                raise refusal(part, getattr(self, part), fix)

    @property
    def rollouts(self) -> int:
        return self.num_steps // self.batch_size

    @property
    def steps_per_rollout(self) -> int:
        return self.ppo_epochs * self.batch_size // self.ppo_batch_size


class PPORun(Run):
    """`samples_per_step` is a rollout's. `Prompts` sets the number of epochs."""

    model_keys = ("policy_model", "reward_and_value_model")
    known_keys = (
        *Run.known_keys,
        *model_keys,
        *(key.name for key in fields(PPOSettings)),
        *("ref_policy_checkpointer", "value_checkpointer", "reward_checkpointer"),
    )

    def __init__(self, cfg: DictConfig, name: str) -> None:
        self.ppo = ppo = PPOSettings(**parse_keys(fields(PPOSettings), cfg))
        for key in ("epochs", "dataset_val"):
            if not is_unset(cfg.get(key)):
                fix = "PPO runs for num_steps prompts, and is judged by its reward; remove the key."
                raise refusal(key, cfg[key], fix)
        super().__init__(cast(DictConfig, OmegaConf.merge(cfg, {"epochs": ppo.rollouts})), name)
        if self.world.size > 1:
            raise refusal("--nproc_per_node", self.world.size, "PPO runs on one device.")
        if self.settings.options.log_activations:
            raise refusal("log_activations", True, "PPO trains two models; turn it off.")
        if self.settings.options.log_noise_scale and ppo.ppo_batch_size == 1:
            fix = "it compares two or more parts of each batch; set ppo_batch_size=2."
            raise refusal("log_noise_scale", True, fix)
        if ppo.whiten_rewards:
            self.say("warning: whiten_rewards has no effect, here or in stock torchtune.")
        self.fingerprint.add("ppo_epochs", ppo.ppo_epochs)
        self.fingerprint.add("ppo_batch_size", ppo.ppo_batch_size)
        self.journal.facts |= {"kl_coeff": ppo.kl_coeff, "samples_per_step": ppo.ppo_batch_size}
        # The trajectories are in no checkpoint, so a save waits until they are used up.
        self.saver.can_save = lambda: self.progress.batches_done % ppo.steps_per_rollout == 0

    def _global_batch_size(self) -> int:
        return self.settings.batch_size
