"""The recipes and the frameworks on a GPU, against the oracles of their tests on the CPU."""

import math

import pytest
import test_hf
import test_lightning
import test_methods
import test_ppo
import test_tracing
import test_trl
import test_verdicts
import torch

from torchtune_gradnorm.records.history import History

import oracle
import parts
from ranks import launch
from runs import (
    EVERYTHING,
    TIED,
    assert_agree,
    data,
    in_steps,
    saved_weights,
    start_weights,
    stored,
    train,
)

DEVICE = "cuda"
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


@pytest.mark.parametrize(
    ("ranks", "changes"),
    [
        (0, {}),
        (0, {"optimizer_in_bwd": True, "clip_grad_norm": "inf"}),
        (0, {"enable_activation_checkpointing": True, "enable_activation_offloading": True}),
        (0, {"compile": True}),
        (1, {"fsdp_cpu_offload": True}),
        (2, {"log_noise_scale": True}),
        (2, {"fsdp_cpu_offload": True, "log_noise_scale": True}),
    ],
)
def test_the_recipe_agrees_with_the_oracle(tmp_path, ranks, changes):
    if ranks > torch.cuda.device_count():
        pytest.skip(f"needs {ranks} GPUs")
    changes = {"clip_grad_norm": 0.5, "log_peak_memory_stats": True} | EVERYTHING | changes
    changes |= {"device": "cuda", "batch_size": 4 // max(ranks, 1)}
    run = train(tmp_path, ranks=ranks, environment={"NVIDIA_TF32_OVERRIDE": "0"}, **changes)
    steps, limit = in_steps(parts.samples(12), 4), float(changes["clip_grad_norm"])
    assert_agree(
        run.metrics, oracle.train(oracle.Llama(start_weights()), steps, limit=limit), rel=1e-3
    )
    assert run.metrics[0]["peak_memory_alloc"] > 0


@pytest.mark.parametrize("method", test_methods.METHODS)
def test_each_method_agrees_with_the_oracle(tmp_path, method):
    recipe, changes = test_methods.METHODS[method]
    changes, adapters = changes | {"device": DEVICE}, {}
    if "model" in changes:
        still = {"optimizer": test_methods.STILL, "max_steps_per_epoch": 1}
        train(tmp_path / "start", recipe, **still, **changes)
        adapters = saved_weights(tmp_path / "start", pattern="adapter_model.pt")
    flags = EVERYTHING | {"log_noise_scale": True, "log_activations": True}
    metrics = train(tmp_path, recipe, clip_grad_norm=0.05, **flags, **changes).metrics
    steps, rel = (1, 2e-3) if "qat" in method else (3, 1e-4)
    wanted = test_methods.oracle_history(method, adapters)
    assert_agree(metrics[:steps], wanted[:steps], rel=rel, keys=["loss", "grad_norm"])


def test_ppo_agrees_with_the_oracle(tmp_path):
    config, overrides = test_ppo.config(tmp_path, device=DEVICE), [*test_ppo.GREEDY, "ppo_epochs=3"]
    metrics = train(tmp_path, test_ppo.RECIPE, config=config, overrides=overrides).metrics
    assert_agree(metrics, test_ppo.oracle_steps(3), rel=1e-4, keys=["loss", "grad_norm", "ratios"])


def test_a_nan_is_traced_with_the_same_dropout_masks(tmp_path):
    fault = {"module": "layers.1.mlp", "direction": "forward"}
    cases = {"nan": {"fault": fault, "device": DEVICE}}
    [results] = launch(0, test_tracing.run_all, test_tracing.run_recipe, tmp_path, cases)
    found = test_tracing.origin_of(results["nan"], "recurs", "direction", "module")
    assert found == (True, "forward", "layers.1.mlp")


def test_a_wrecked_run_is_rolled_back(tmp_path):
    overrides = [*test_verdicts.WRECKED, "batch_size=4", "optimizer.at=[90]", f"device={DEVICE}"]
    run = test_verdicts.demo(tmp_path, *overrides)
    assert not run.exit
    assert [(i.kind, i.step) for i in History.load(tmp_path).incidents] == [("rollback", 91)]
    assert run.metrics[-1]["loss"] < run.metrics[0]["loss"] / 2


def test_a_paged_optimizer_resumes_from_a_background_save(tmp_path):
    pytest.importorskip("bitsandbytes")
    model = TIED | {"embed_dim": 256, "intermediate_dim": 512}  # Smaller states are not paged.
    changes = {"device": "cuda", "epochs": 2, "enable_async_checkpointing": True, "model": model}
    changes["optimizer"] = {"_component_": "bitsandbytes.optim.PagedAdamW", "lr": 1e-3}
    whole = train(tmp_path, **changes).metrics
    resumed = train(tmp_path, resume_from_checkpoint=True, **changes).metrics
    assert_agree(resumed, whole, rel=1e-4)


@pytest.mark.parametrize("ranks", [0, 2])
@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
def test_a_step_checkpoint_resumes_in_the_middle_of_an_epoch(tmp_path, ranks, rounding):
    if ranks > torch.cuda.device_count():
        pytest.skip(f"needs {ranks} GPUs")
    changes = {"device": DEVICE, "dtype": "bf16", "update_rounding": rounding, "ranks": ranks}
    changes |= {"dataset": data(40), "save_every_n_steps": 3, "batch_size": 4 // max(ranks, 1)}
    whole = train(tmp_path, **changes).metrics
    assert not (tmp_path / "checkpoints/step_10").exists()
    assert_agree(train(tmp_path, resume_from_checkpoint=True, **changes).metrics, whole, rel=1e-2)


@pytest.mark.parametrize(
    ("arguments", "rel"),
    [
        ({}, 1e-4),
        ({"fp16": True}, 0.01),
        ({"zero": {"stage": 2}}, 1e-4),
        ({"zero": {"stage": 3}, "bf16": True}, 0.04),
    ],
)
def test_the_trainer_agrees_with_the_oracle(tmp_path, arguments, rel):
    case = arguments | {"use_cpu": False}
    [results] = launch(1, test_hf._run_all, tmp_path, {"run": case})
    wanted, _ = test_hf.expected(lora=False)
    keys = [key for key in wanted[0] if "grad" in key]
    assert_agree(results["run"][0], wanted, rel=rel, keys=keys)


def _trl_run(folder, method):
    return {method: test_trl.train(folder, method, EVERYTHING, use_cpu=False)}


@pytest.mark.parametrize("method", test_trl.METHODS)
def test_trl_agrees_with_the_oracle(tmp_path, method):
    wanted = test_trl.expected(method, launch(1, _trl_run, tmp_path, method))
    assert_agree(stored(tmp_path).metrics, wanted, rel=1e-4, absolute=1e-6)


def _lightning_run(folder, precision):
    test_lightning.fit(
        folder, accelerator=DEVICE, precision=precision, max_steps=4, bad={4: math.nan}
    )


@pytest.mark.parametrize(("precision", "rel"), [("32-true", 1e-4), ("bf16-mixed", 0.04)])
def test_lightning_agrees_with_the_oracle_and_skips_a_nan(tmp_path, precision, rel):
    launch(0, _lightning_run, tmp_path, precision)
    *sound, skipped = stored(tmp_path).metrics
    assert_agree(sound, test_lightning.expected(), rel=rel)
    assert skipped["skipped_steps"] == 1
