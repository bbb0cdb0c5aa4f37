"""`log_activations` against the float64 oracle."""

import contextlib
import copy
import io
import math
import os
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from test_hf import build_model, build_trainer
from torch import nn

from torchtune_gradnorm.errors import SettingError
from torchtune_gradnorm.monitor import GradMonitor
from torchtune_gradnorm.monitor.attention_logits import largest_logit

import oracle
import parts
from ranks import launch, on_ranks
from runs import TP_PLAN, assert_agree, data, start_weights, stored, tune, write_config


class Observed(oracle.Llama):
    """Each block's output is the input of the next norm, and the logits are softmax's."""

    def normed(self, x, name):
        if name == "norm" or name.endswith("sa_norm"):
            self.streams.append(x.detach())
        return super().normed(x, name)

    def observe(self, sample):
        self.streams, scores = [], []

        def softmax(x, dim):
            scores.append(x)
            return torch.softmax(x, dim)

        with patch.object(torch.Tensor, "softmax", softmax):
            logits, _ = self.at_targets(sample["tokens"], sample["labels"])
        live = len(sample["tokens"]) - 1
        queries = [at for at in range(live) if at < 16 or at % 16 == 0]
        largest = max(layer[:, queries].max().item() for layer in scores)
        return [x[:live] for x in self.streams[1:]], largest, logits.detach().logsumexp(-1)


def expected(samples, prefix=""):
    streams, largest, log_z = zip(*map(Observed(start_weights()).observe, samples), strict=True)
    metrics = {"attention_logit_max": max(largest), "log_z": torch.cat(log_z).mean().item()}
    for number, outputs in enumerate(map(torch.cat, zip(*streams, strict=True))):
        metrics[f"rms/{prefix}layers.{number}"] = outputs.square().mean().sqrt().item()
        metrics[f"abs_max/{prefix}layers.{number}"] = outputs.abs().max().item()
    return {f"activations/{name}": value for name, value in metrics.items()}


def activations(metrics):
    return {name: value for name, value in metrics.items() if name.startswith("activations/")}


def run_recipes(folder, cases):
    size = int(os.environ.get("WORLD_SIZE", 1))
    # At a rate of 0 the oracle's weights serve every step. Validation precedes the measured one.
    common = {"log_activations": True, "grad_stats_every_n_steps": 2, "batch_size": 4 // size}
    common |= {"optimizer": {"_component_": "torch.optim.SGD", "lr": 0.0}}
    common |= {"dataset": data(24, masked=[9]), "gradient_accumulation_steps": 2}
    common |= {"dataset_val": data(4, seed=5), "run_val_every_n_steps": 1}
    recipe = "full_finetune_distributed" if size > 1 else "full_finetune_single_device"
    for name, changes in cases.items():
        settings = common | changes | {"output_dir": str(folder / name)}
        config = write_config(folder / f"{name}{os.getpid()}", **settings)
        code, _ = tune(["run", recipe, "--config", config])
        assert not code, code


@pytest.mark.parametrize("size", [1, 2])
def test_recipes_agree_with_the_oracle(tmp_path, size):
    cases = {
        "plain": {},
        "checkpointed": {"enable_activation_checkpointing": True},
        "all logits": {"loss": {"_component_": "parts.PoisonedLoss"}},
        "system prompt": {"dataset": data(24, masked=[9], system=[5, 6, 7])},
        "single rows": {"batch_size": 1, "gradient_accumulation_steps": 8 // size},
    }
    if size == 2:
        cases["split"] = {"tensor_parallel_dim": 2, "tensor_parallel_plan": TP_PLAN}
        cases["split"] |= {"batch_size": 4}
        cases["filler"] = {"custom_sharded_layers": ["layers.0.mlp"]}
        on_ranks(2, run_recipes, tmp_path, cases)
    else:
        launch(0, run_recipes, tmp_path, cases)
    for name in cases:
        samples = parts.samples(24, masked=[9], system=[5, 6, 7] * (name == "system prompt"))
        wanted = expected([samples[8], *samples[10:16]])
        first, second, third = map(activations, stored(tmp_path / name).metrics)
        assert first == third == {}
        assert second == pytest.approx(wanted, rel=1e-5), name


def run_trainers(folder, cases):
    from torchtune_gradnorm.hf import attach

    for name, keywords in cases.items():
        trainer = build_trainer(folder / name, learning_rate=0.0, max_steps=2, **keywords)
        attach(trainer, log_activations=True)
        with contextlib.redirect_stdout(io.StringIO()) as console:
            trainer.train()
    return console.getvalue()


@pytest.mark.parametrize("size", [1, 2])
def test_the_trainer_agrees_with_the_oracle(tmp_path, size):
    reentrant = {"gradient_checkpointing_kwargs": {"use_reentrant": True}}
    cases = {"plain": {}, "checkpointed": {"gradient_checkpointing": True} | reentrant}
    console, *_ = launch(size if size > 1 else 0, run_trainers, tmp_path, cases)
    assert "activations/log_z" in console and "layers.0" not in console
    wanted = [expected(parts.samples(200)[at : at + 8], "model.") for at in (0, 8)]
    for name in cases:
        assert_agree(stored(tmp_path / name).metrics, wanted)


def monitored(model, **options):
    return GradMonitor(model, torch.optim.SGD(model.parameters(), 0.1), **options)


def test_left_padding_and_other_passes_stay_out_and_no_weight_changes():
    [sample], model = parts.samples(1), build_model(lora=False)
    plain = copy.deepcopy(model)
    tokens, labels = (torch.tensor([sample[key]]) for key in ("tokens", "labels"))
    inputs = {"input_ids": F.pad(tokens, (3, 0)), "labels": F.pad(labels, (3, 0), value=-100)}
    inputs["attention_mask"] = F.pad(torch.ones_like(tokens), (3, 0))
    monitor, other = monitored(model, log_activations=True), monitored(plain)
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in plain.modules())
    with torch.no_grad():
        model(tokens.flip(1))
    with monitor.paused():
        model(tokens.flip(1))
    for each in (model, plain):
        each(**inputs).loss.backward()
    found, wanted = activations(monitor.step()), expected([sample], "model.")
    other.step()
    del found["activations/attention_logit_max"], wanted["activations/attention_logit_max"]
    assert found == pytest.approx(wanted, rel=1e-5)
    assert all(map(torch.equal, model.parameters(), plain.parameters()))


@pytest.mark.parametrize("additive", [False, True])
def test_hidden_keys_and_unsampled_queries_give_no_logit(additive):
    query, key = torch.zeros(1, 2, 40, 1), torch.ones(1, 1, 40, 1)
    query[0, 1, [16, 17, 32], 0], key[0, 0, 5] = torch.tensor([3.0, 50, 70]), 100
    mask, live = torch.arange(40) != 5, torch.arange(40)[None] < 30
    mask = torch.zeros(40).masked_fill(~mask, -math.inf) if additive else mask
    assert largest_logit({"query": query, "key": key, "attn_mask": mask, "scale": 2}, live) == 6


def test_what_a_model_lacks_is_left_out_with_one_line(caplog):
    model, x = nn.Sequential(nn.Linear(3, 3)), torch.randn(5, 3)
    monitor = monitored(model, log_activations=True)
    for _ in range(2):
        (y := model(x)).sum().backward()
        assert activations(monitor.step()) == {
            "activations/rms/0": pytest.approx(y.square().mean().sqrt().item()),
            "activations/abs_max/0": y.abs().max().item(),
        }
    [line] = caplog.messages
    assert "attention_logit_max" in line and "log_z" in line


def test_refusals():
    with pytest.raises(SettingError, match="no numbered blocks"):
        monitored(nn.Linear(1, 1), log_activations=True)
    model = nn.Sequential(nn.Linear(1, 1))
    model[0].compile(backend="eager")
    with pytest.raises(SettingError, match="compile hides"):
        monitored(model, log_activations=True)
