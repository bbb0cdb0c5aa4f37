"""The PPO recipe on tiny models: against a float64 oracle, against stock, and on a small task."""

import os
import signal

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from test_settings import STOCK

from torchtune_gradnorm.analysis.judge import Judge
from torchtune_gradnorm.analysis.verdict import verdict_on
from torchtune_gradnorm.records.history import History

import oracle
import parts
from ranks import launch
from runs import (
    SHAPE,
    UNTIED,
    assert_agree,
    assert_same_weights,
    attempt,
    data,
    saved_weights,
    start_weights,
    timeless,
    train,
    train_stock,
    tune,
)

RECIPE = "ppo_full_finetune_single_device"
CLASSIFIER = SHAPE | {"vocab_size": 132, "num_classes": 1, "rope_base": 500_000}
CLASSIFIER["_component_"] = "torchtune.models.mistral.mistral_classifier"
STOPS, LENGTH = list(range(4, 132, 4)), 6
GREEDY = ["top_k=1", f"stop_token_ids={STOPS}", "min_response_length=2", "penalise_no_eos=True"]


def reward_weights():
    """The score is 1 if the last token is odd, and -1 if it is even."""
    weights = {name: w * (w.ndim == 1) for name, w in start_weights(CLASSIFIER).items()}
    weights["tok_embeddings.weight"][:] = (torch.arange(132) % 2 * 2.0 - 1)[:, None]
    weights["output.weight"][:] = 1 / 32
    return weights


def config(folder, **changes):
    """Stock's own config, with tiny models and a dataset that needs no download."""
    cfg = OmegaConf.load(STOCK / "configs/mistral/7B_full_ppo_low_memory.yaml")
    (folder / "start").mkdir(parents=True, exist_ok=True)
    files = {"policy": start_weights(UNTIED), "value": start_weights(CLASSIFIER, 1)}
    for name, weights in (files | {"reward": reward_weights()}).items():
        torch.save(weights, folder / f"start/{name}.pt")
    for key, name in (
        ("", "policy"),
        ("ref_policy_", "policy"),
        ("value_", "value"),
        ("reward_", "reward"),
    ):
        cfg[f"{key}checkpointer"] |= {
            "_component_": "torchtune.training.FullModelTorchTuneCheckpointer",
            "checkpoint_dir": str(folder / "start"),
            "checkpoint_files": [f"{name}.pt"],
        }
    tiny = {
        "output_dir": str(folder), "policy_model": UNTIED, "reward_and_value_model": CLASSIFIER,
        "tokenizer": {"_component_": "torchtune_gradnorm.demo.AsciiTokenizer"}, "dataset": data(8),
        "optimizer": {"_component_": "torch.optim.AdamW", "lr": 1e-3, "eps": 1e-4},
        "device": "cpu", "dtype": "fp32", "compile": False, "seed": 0, "shuffle": False,
        "optimizer_in_bwd": False, "batch_size": 8, "ppo_batch_size": 8, "forward_batch_size": 4,
        "num_steps": 8, "max_generated_tokens": LENGTH, "min_response_length": None,
        "penalise_no_eos": False, "stop_token_ids": [999],
    }  # fmt: skip
    for key, value in (tiny | changes).items():
        cfg[key] = value
    OmegaConf.save(cfg, folder / "config.yaml")
    return folder / "config.yaml"


def oracle_rollout(policy, value, prompt):
    """Greedy. Only the response's own positions, and the one where its score is paid, are kept."""
    tokens = list(prompt)
    for _ in range(LENGTH):
        tokens.append(int(policy.logits(tokens)[-1].argmax()))
    stops = [at for at, token in enumerate(tokens[len(prompt) :]) if token in STOPS]
    size = stops[0] + 1 if stops else LENGTH
    score = (tokens[len(prompt) + size - 1] % 2 * 2 - 1) / (1 + 1e-5) ** 0.5
    score = -3 if size == LENGTH or size < 3 else score
    paid = size + (1 < size < LENGTH)

    def evaluate():
        logits = policy.logits(tokens)[len(prompt) - 1 : -1] / 0.7
        chosen = logits.log_softmax(-1)[range(LENGTH), tokens[len(prompt) :]]
        return chosen[:size], value.logits(tokens)[len(prompt) - 1 : -1, 0][:paid]

    log_probs, values = (x.detach() for x in evaluate())
    errors = torch.cat([values[1:], torch.tensor([score])]) - values
    advantages = torch.stack(
        [errors[t:] @ 0.95 ** torch.arange(paid - t).double() for t in range(paid)]
    )
    return evaluate, log_probs, values, advantages[:size], advantages + values, score


def oracle_steps(count):
    policy, value = oracle.Llama(start_weights(UNTIED)), oracle.Llama(start_weights(CLASSIFIER, 1))
    rollouts = [oracle_rollout(policy, value, row["tokens"]) for row in parts.samples(8)]
    evaluators, *columns, scores = zip(*rollouts, strict=True)
    old_log_probs, old_values, advantages, returns = map(torch.cat, columns)
    assert len({len(log_probs) for log_probs in columns[0]}) > 2
    advantages = (advantages - advantages.mean()) / advantages.std() + advantages.mean()
    models = {"policy": policy, "value": value}
    weights = {f"{key}.{name}": w for key in models for name, w in models[key].trained.items()}
    optimizer, history = torch.optim.AdamW(weights.values(), 1e-3, eps=1e-4), []
    for _ in range(count):
        log_probs, values = map(
            torch.cat, zip(*(evaluate() for evaluate in evaluators), strict=True)
        )
        ratios = (log_probs - old_log_probs).exp()
        policy_loss = -torch.minimum(
            advantages * ratios, advantages * ratios.clamp(0.8, 1.2)
        ).mean()
        near = values.clamp(old_values - 0.2, old_values + 0.2)
        value_loss = torch.maximum((values - returns) ** 2, (near - returns) ** 2).mean() / 2
        optimizer.zero_grad()
        (loss := policy_loss + 0.1 * value_loss).backward()
        metrics = {"loss": loss, "policy_loss": policy_loss, "value_loss": value_loss}
        metrics = {name: x.item() for name, x in (metrics | {"ratios": ratios.mean()}).items()}
        metrics |= oracle.gradient_metrics({name: w.grad for name, w in weights.items()})
        for key, model in models.items():
            metrics[f"grad_norm/{key}"] = oracle.norm(*(w.grad for w in model.trained.values()))
        history.append(metrics | {"scores": np.mean(scores)})
        optimizer.step()
    return history


@pytest.mark.parametrize(
    "override", ["log_noise_scale=True", "gradient_accumulation_steps=4", "optimizer_in_bwd=True"]
)
def test_the_loss_and_the_gradients_are_the_oracles(tmp_path, override):
    overrides = [*GREEDY, override, "ppo_epochs=3", "log_layer_norms=True"]
    run = train(tmp_path, RECIPE, config=config(tmp_path), overrides=overrides)
    wanted = oracle_steps(3)
    assert_agree(run.metrics[:1], wanted[:1], absolute=1e-7)
    assert_agree(run.metrics, wanted, keys=["loss", "grad_norm", "grad_norm/value", "ratios"])
    assert "does not use" not in run.stderr


def both_models(folder, epoch):
    return saved_weights(folder, epoch) | {
        f"value.{name}": weight for name, weight in saved_weights(folder / "value", epoch).items()
    }


@pytest.mark.parametrize("in_backward", [False, True])
def test_it_updates_as_stock_does_and_resumes_stocks_checkpoint(tmp_path, in_backward):
    folder, changes = tmp_path / "stock", {"num_steps": 16, "optimizer_in_bwd": in_backward}
    stock = train_stock(folder, recipe=RECIPE, config=config(folder, **changes), overrides=GREEDY)
    ours = train(tmp_path, RECIPE, config=config(tmp_path, **changes), overrides=GREEDY)
    keys = ["loss", "scores", "kl", "rlhf_reward", "response_lengths", "num_stop_tokens"]
    assert_agree(ours.metrics, stock, rel=1e-4, absolute=1e-5, keys=keys)
    assert_same_weights(both_models(tmp_path, 0), both_models(folder, 0), 1e-5)

    overrides = [*GREEDY, "resume_from_checkpoint=True"]
    resumed = train(folder, RECIPE, config=folder / "config.yaml", overrides=overrides)
    assert resumed.steps == [2]
    assert_agree(resumed.metrics, stock[1:], rel=1e-4, absolute=1e-5, keys=keys)
    assert (folder / "earlier/1/value/epoch_1").is_dir()
    if not in_backward:  # There stock does not store the policy's optimizer.
        assert_same_weights(both_models(tmp_path, 1), both_models(folder, 1), 1e-5)


def task(folder, rollouts, **changes):
    sizes = {"batch_size": 16, "forward_batch_size": 16, "max_generated_tokens": 2}
    sizes |= {"dataset": data(320), "num_steps": 16 * rollouts, "temperature": 1.0}
    return config(folder, **sizes | {"enable_activation_checkpointing": False} | changes)


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_the_reward_rises_and_the_run_is_healthy(tmp_path, seed):
    cfg = task(tmp_path, 40, seed=seed, clip_grad_norm=1.0)
    run = train(tmp_path, RECIPE, config=cfg, overrides=["optimizer.lr=3e-3"])
    scores = [step["scores"] for step in run.metrics]
    assert np.mean(scores[-10:]) > np.mean(scores[:10]) + 0.5
    assert verdict_on(History.load(tmp_path)).name == "healthy"
    assert "warning" not in run.stderr


def test_at_a_ruinous_rate_it_is_not(tmp_path):
    attempt(tmp_path, RECIPE, config=task(tmp_path, 12), overrides=["optimizer.lr=0.5"])
    verdict = verdict_on(History.load(tmp_path))
    assert (verdict.is_trouble, "too high" in verdict.cause) == (True, True)


def _stop_at_step_3(arguments):
    parts.Watched.at_step = lambda step, _: step == 3 and os.kill(os.getpid(), signal.SIGTERM)
    return tune(arguments)


def test_an_interrupted_run_finishes_its_rollout_and_resumes_to_the_same_rewards(tmp_path):
    changes = {"optimizer": {"_component_": "parts.Watched", "lr": 3e-3}, "ppo_epochs": 2}
    changes |= {"dataset": data(48), "shuffle": True}
    whole = train(tmp_path / "whole", RECIPE, config=task(tmp_path / "whole", 4, **changes))
    cfg = task(tmp_path, 4, **changes)
    [(code, stderr)] = launch(0, _stop_at_step_3, ["run", RECIPE, "--config", cfg])
    assert (code, "saved step 4" in stderr) == (143, True)
    resumed = train(tmp_path, RECIPE, config=cfg, overrides=["resume_from_checkpoint=auto"])
    assert resumed.steps == list(range(1, 17))
    assert timeless(resumed.metrics) == timeless(whole.metrics)
    assert_same_weights(both_models(tmp_path, 1), both_models(tmp_path / "whole", 1))


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("ppo_batch_size=3", "a divisor of batch_size=8"),
        ("num_steps=4", "it counts prompts"),
        ("temperature=hot", "use a number"),
        ("value_checkpointer.output_dir=elsewhere", "a folder of its own"),
    ],
)
def test_refusals(tmp_path, override, words):
    assert words in attempt(tmp_path, RECIPE, config=config(tmp_path), overrides=[override]).exit


def judged(rewards, norms):
    judge = Judge()
    for step, (reward, norm) in enumerate(zip(rewards, norms, strict=True), start=1):
        judge.add_step(step, {"loss": 0.01 * step, "reward": reward}, norm, has_incident=False)
    return judge.verdict()


def test_the_verdict_follows_the_reward_and_not_the_loss_or_a_zero_gradient():
    rising = np.linspace(0, 1, 150) + np.random.default_rng(0).normal(0, 0.05, 150)
    assert judged(rising, [1.0] * 100 + [0.0] * 50).name == "healthy"
    collapsed = judged([*rising, *rising[:10]], [1.0] * 160)
    assert (collapsed.name, "reward fell" in collapsed.evidence) == ("diverged", True)
