"""Generating a batch of trajectories, scoring it, and dealing it out as micro-batches."""

import contextlib
import dataclasses
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchtune import generation, rlhf, training
from torchtune.data import CROSS_ENTROPY_IGNORE_IDX
from torchtune.modules import local_kv_cache

from torchtune_gradnorm.monitor.reduce.devices import CPU, numbers_to_device, to_device
from torchtune_gradnorm.training.data.batch import Batch
from torchtune_gradnorm.training.data.loader import chunk
from torchtune_gradnorm.training.ppo.prompts import Prompts, Step
from torchtune_gradnorm.training.ppo.run import PPORun
from torchtune_gradnorm.training.randomness import seed_all


class Trajectories(NamedTuple):
    """A row for each. `tokens` has the prompt too, and the others a column for each response token.

    Attributes:
        is_response: False after the first stop token.
        has_value: The same, and one position more, where the score is paid.
    """

    tokens: Tensor
    is_response: Tensor
    has_value: Tensor
    log_probs: Tensor
    values: Tensor
    advantages: Tensor
    returns: Tensor


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrajectoryBatch(Batch):
    """A micro-batch whose targets are its responses.

    Attributes:
        value_weight: Its share of the step's value positions, times the step's response tokens.
        rollout_metrics: Those of the whole rollout that it comes from.
    """

    trajectories: Trajectories
    value_weight: float
    rollout_metrics: dict[str, Tensor | float]


def model_inputs(tokens: Tensor, pad_id: int) -> dict[str, Tensor]:
    is_token = tokens != pad_id
    return {
        "tokens": tokens,
        "input_pos": generation.get_position_ids_from_padding_mask(is_token),
        "mask": generation.get_causal_mask_from_padding_mask(is_token),
    }


def at_responses(model: Any, inputs: dict[str, Tensor], length: int) -> Tensor:
    """The outputs that predict the last `length` tokens. The output layer sees no others."""
    with model.norm.register_forward_hook(lambda *call: call[-1][:, -length - 1 : -1]):
        return model(**inputs)


class Rollouts:
    """Keeps the latest rollout, and makes the next when a step needs it."""

    def __init__(
        self,
        run: PPORun,
        prompts: Prompts,
        policy: Any,
        value: nn.Module,
        reference: nn.Module,
        reward: nn.Module,
    ) -> None:
        self._run, self._ppo, self._prompts = run, run.ppo, prompts
        self._policy, self._value, self._reference, self._reward = policy, value, reference, reward
        self._pad_id = prompts.tokenizer.pad_id
        stop_ids = run.ppo.stop_token_ids or getattr(prompts.tokenizer, "stop_tokens", [])
        if not stop_ids:
            run.say("warning: there are no stop_token_ids, so each response has the full length.")
        self._stop_ids = numbers_to_device(list(stop_ids), run.world.device, torch.int64)
        self._number: int | None = None

    def micro_batches(self, step: Step, *, at_least_two: bool = False) -> list[TrajectoryBatch]:
        """For `Trainer.train_step`. `at_least_two` splits a step that would be one micro-batch."""
        if step.rollout != self._number:
            self._generate(step)
        parts = max(self._ppo.gradient_accumulation_steps, 1 + at_least_two)
        counts = (self._on_host.is_response, self._on_host.has_value)
        responses, values = (int(mask[list(step.picks)].sum()) for mask in counts)
        size = -(-len(step.picks) // parts)
        return [self._batch(step, picks, responses / values) for picks in chunk(step.picks, size)]

    def _batch(self, step: Step, picks: Sequence[int], value_scale: float) -> TrajectoryBatch:
        host, device = (
            Trajectories(*(x[list(picks)] for x in self._on_host)),
            self._run.world.device,
        )
        length = host.is_response.shape[1]
        labels = torch.full_like(host.tokens, CROSS_ENTROPY_IGNORE_IDX)
        labels[:, -length:] = host.tokens[:, -length:].where(host.is_response, labels[:, -length:])
        batch = Batch.from_collated(
            model_inputs(host.tokens, self._pad_id) | {"labels": labels},
            CROSS_ENTROPY_IGNORE_IDX,
            device,
            pairs=False,
            sample_ids=[step.prompts[pick] for pick in picks],
        )
        return TrajectoryBatch(
            **vars(batch),
            trajectories=Trajectories(*(to_device(x, device) for x in host)),
            value_weight=int(host.has_value.sum()) * value_scale,
            rollout_metrics=self._metrics,
        )

    @torch.no_grad()
    def _generate(self, step: Step) -> None:
        ppo, started = self._ppo, time.perf_counter()
        seed_all(self._run.seed, step.rollout)
        prompts = self._prompts.tokens(step.prompts)
        parts = map(self._respond, prompts.split(ppo.forward_batch_size))
        tokens, is_padding, log_probs, reference, values, scores = map(
            torch.cat, zip(*parts, strict=True)
        )
        last = training.get_unmasked_sequence_lengths(is_padding)
        if ppo.penalise_no_eos or ppo.min_response_length:
            is_penalised = rlhf.get_reward_penalty_mask(
                is_padding, last, ppo.penalise_no_eos, ppo.min_response_length
            )
            scores = scores.masked_fill(is_penalised, ppo.reward_penalty)
        # As in stock, the score is paid one position after the response, where there is one.
        paid_at = last + ((last > 0) & (last < ppo.max_generated_tokens - 1))
        has_value = (~is_padding).scatter(1, paid_at[:, None], True)
        log_probs, reference = (x.masked_fill(is_padding, 0) for x in (log_probs, reference))
        values = values.masked_fill(~has_value, 0)
        rewards, kl, kl_rewards = rlhf.get_rewards_ppo(
            scores, log_probs, reference, ppo.kl_coeff, paid_at
        )
        estimates = rlhf.estimate_advantages(values, rewards, ppo.gamma, ppo.lmbda, ~is_padding)
        whole = tokens, ~is_padding, has_value, log_probs, values, *estimates
        self._number, self._on_host = step.rollout, Trajectories(*(x.to(CPU) for x in whole))
        self._metrics: dict[str, Tensor | float] = {
            "scores": scores.mean(),
            "rlhf_reward": rewards.sum(1).mean(),
            "kl": kl.sum(1).mean(),
            "kl_reward": kl_rewards.sum(1).mean(),
            "response_lengths": last.float().mean(),
            "num_stop_tokens": is_padding.any(1).sum(),
            "tokens_per_second_per_gpu_trajectory": prompts.numel()
            / (time.perf_counter() - started),
        }

    def _respond(self, prompts: Tensor) -> tuple[Tensor, ...]:
        ppo, world, length = self._ppo, self._run.world, self._ppo.max_generated_tokens
        cache = local_kv_cache(
            self._policy,
            batch_size=len(prompts),
            device=world.device,
            dtype=world.dtype,
            decoder_max_seq_len=prompts.shape[1] + length,
        )
        only_last = self._policy.norm.register_forward_hook(lambda *call: call[-1][:, -1:])
        with cache if ppo.enable_kv_cache else contextlib.nullcontext(), only_last:
            tokens, logits = generation.generate(
                self._policy,
                prompts,
                max_generated_tokens=length,
                pad_id=self._pad_id,
                temperature=ppo.temperature,
                top_k=ppo.top_k,
            )
        inputs, responses = model_inputs(tokens, self._pad_id), tokens[:, -length:].clone()
        log_probs = rlhf.logits_to_logprobs(logits, responses, ppo.temperature)
        logits = at_responses(self._reference, inputs, length)
        reference = rlhf.logits_to_logprobs(logits, responses, ppo.temperature)
        values = at_responses(self._value, inputs, length).squeeze(-1)
        is_padding, _ = rlhf.truncate_sequence_at_first_stop_token(
            responses, self._stop_ids, self._pad_id
        )
        ends = training.get_unmasked_sequence_lengths(is_padding) + prompts.shape[1]
        scores = self._reward(**inputs).squeeze(-1).gather(1, ends[:, None]).squeeze(1)
        return tokens, is_padding, log_probs, reference, values, scores
