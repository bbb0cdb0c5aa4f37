"""The Trainer adapter, with real transformers and DeepSpeed on gloo ranks."""

import functools
import json
import math
import os
import sys
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torchtune.models.convert_weights import tune_to_hf

from torchtune_gradnorm.report import write_report

import oracle
import parts
from ranks import launch
from runs import (
    EVERYTHING,
    assert_agree,
    assert_same_weights,
    data,
    in_steps,
    start_weights,
    stored,
    train,
)

ALL = EVERYTHING | {"log_noise_scale": True}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
ADAPTED = {f"layers.{n}.attn.v_proj": f"model.layers.{n}.self_attn.v_proj" for n in range(2)}


def adapters():
    generator = torch.Generator().manual_seed(1)
    return {
        f"{layer}.lora_{side}.weight": torch.randn(shape, generator=generator) * 0.1
        for layer in ADAPTED
        for side, shape in (("a", (3, 32)), ("b", (16, 3)))
    }


def hf_name(name):
    if "lora_" in name:
        layer, side = name.removesuffix(".weight").split(".lora_")
        return f"base_model.model.{ADAPTED[layer]}.lora_{side.upper()}.default.weight"
    return next(iter(tune_to_hf({name: start_weights()[name]}, 4, 2, 32)))


def build_model(lora):
    import peft
    from transformers import LlamaConfig, LlamaForCausalLM

    model = LlamaForCausalLM(
        LlamaConfig(
            vocab_size=131, hidden_size=32, intermediate_size=64, num_hidden_layers=2,
            num_attention_heads=4, num_key_value_heads=2, rms_norm_eps=1e-5, rope_theta=500_000,
            tie_word_embeddings=True, use_cache=False,
        )
    )  # fmt: skip
    model.load_state_dict(tune_to_hf(start_weights(), 4, 2, 32), strict=False)
    if lora:
        model = peft.get_peft_model(
            model, peft.LoraConfig(r=3, lora_alpha=6, target_modules=["v_proj"])
        )
        model.load_state_dict({hf_name(k): v for k, v in adapters().items()}, strict=False)
    return model


def build_trainer(folder, *, zero=None, lora=False, fsdp=False, bad=None, **arguments):
    """`bad` maps steps to factors on their loss."""
    os.environ |= {
        "DS_ACCELERATOR": "cpu" if arguments.get("use_cpu", True) else "cuda",
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    from accelerate.state import AcceleratorState, GradientState
    from accelerate.utils import DistributedType
    from torchtune.data import padded_collate_sft
    from transformers import Trainer, TrainingArguments
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    # Several trainers share a process, which accelerate does not expect.
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    unset_hf_deepspeed_config()
    for key in [key for key in os.environ if key.startswith(("ACCELERATE_", "FSDP_"))]:
        del os.environ[key]

    settings = {
        "per_device_train_batch_size": 2, "max_steps": 3, "max_grad_norm": 0.1, "logging_steps": 1,
        "gradient_accumulation_steps": 4 // int(os.environ.get("WORLD_SIZE", 1)),
        "learning_rate": 1e-3, "adam_epsilon": 1e-4, "lr_scheduler_type": "constant",
        "save_strategy": "no", "train_sampling_strategy": "sequential", "use_cpu": True,
        "remove_unused_columns": False, "disable_tqdm": True, "report_to": [],
    }  # fmt: skip
    if zero:
        automatic = (
            "train_micro_batch_size_per_gpu",
            "gradient_accumulation_steps",
            "gradient_clipping",
        )
        zero = dict(zero)
        settings["deepspeed"] = dict.fromkeys(automatic, "auto") | zero.pop("top", {})
        settings["deepspeed"] |= {"zero_optimization": zero, "bf16": {"enabled": "auto"}}
    if fsdp:
        settings |= {"fsdp": True, "fsdp_config": {"version": 2}}
    args = TrainingArguments(str(folder), **settings | arguments)
    if fsdp:  # accelerate would quietly use DDP on a CPU.
        args.distributed_state.distributed_type = DistributedType.MULTI_GPU

    class Troubled(Trainer):
        def compute_loss(self, *inputs, **keywords):
            factor = (bad or {}).get(self.state.global_step + 1, 1)
            return super().compute_loss(*inputs, **keywords) * factor

    def collate(rows):
        batch = padded_collate_sft(rows)
        return {"input_ids": batch["tokens"], "labels": batch["labels"]}

    return Troubled(
        build_model(lora), args, train_dataset=parts.samples(200), data_collator=collate
    )


def run_trainer(folder, options=ALL, resume=None, **keywords):
    from torchtune_gradnorm.hf import attach

    trainer = build_trainer(folder, **keywords)
    if options is not None:
        attach(trainer, **options)
    trainer.train(resume_from_checkpoint=resume)
    assert hasattr(next(trainer.model.parameters()), "placements") == keywords.get("fsdp", False)
    weights = {
        name: getattr(p, "ds_tensor", getattr(p, "_local_tensor", p)).detach().clone()
        for name, p in trainer.model.named_parameters()
    }
    return [entry for entry in trainer.state.log_history if "loss" in entry], weights


def _run_all(folder, cases):
    results = {}
    for name, keywords in cases.items():
        try:
            results[name] = run_trainer(folder / name, **keywords)
        except Exception as error:
            if "refused" not in name:
                raise
            results[name] = str(error)
    return results


ZERO = {
    f"zero {stage}{' offload' * bool(extra)}": {"zero": {"stage": stage} | extra}
    for stage in (1, 2, 3)
    for extra in ({}, OFFLOAD)
}
FP32_SUMS = {
    "zero": {"stage": 1, "top": {"data_types": {"grad_accum_dtype": "fp32"}}},
    "bf16": True,
}
MODES = {"ddp": {}, "fsdp": {"fsdp": True}} | ZERO
MODES |= {f"{name} lora": MODES[name] | {"lora": True} for name in MODES}
MODES |= {f"{name} bf16": MODES[name] | {"bf16": True} for name in MODES if "lora" not in name}
MODES |= {
    "zero 0": {"zero": {"stage": 0}},
    "zero 1 fp32 sums bf16": FP32_SUMS,
    "zero 2 round robin": {"zero": {"stage": 2, "round_robin_gradients": True}},
    "zero 2 offload round robin": {"zero": {"stage": 2, "round_robin_gradients": True} | OFFLOAD},
    "zero 3 sub-groups": {
        "zero": {"stage": 3, "sub_group_size": 5000},
        "gradient_checkpointing": True,
    },
}
GUARDED = ["ddp", "fsdp", "zero 1 bf16", "zero 1 fp32 sums bf16", "zero 2 offload", "zero 3"]
TROUBLE = {"max_steps": 22, "bad": {18: math.nan, 20: 100}, "max_grad_norm": 0}
TROUBLE |= {"gradient_accumulation_steps": 1}


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    folder, cases = tmp_path_factory.mktemp("trainer"), dict(MODES)
    for name in GUARDED:
        cases[f"{name} alone"] = MODES[name] | {"options": None}
        cases[f"{name} skip"] = MODES[name] | TROUBLE | {"options": ALL | {"on_grad_spike": "skip"}}
    for name in ("ddp", "zero 2"):
        cases[f"{name} clip"] = MODES[name] | TROUBLE | {"options": ALL | {"on_grad_spike": "clip"}}
    cases["saved"] = MODES["zero 2"] | {"save_strategy": "steps", "save_steps": 2}
    cases["resumed"] = MODES["zero 2"] | {"resume": str(folder / "saved/checkpoint-2")}
    cases["refused"] = {"zero": {"stage": 2, "compute_grad_norm": False}, "max_grad_norm": 0}
    return launch(2, _run_all, folder, cases)[0]


@functools.cache
def expected(lora):
    weights, samples = start_weights() | (adapters() if lora else {}), parts.samples(24)
    model, gradients, counts = oracle.Llama(weights), [], []
    for group in in_steps(samples[:8], 2):
        losses = [oracle.supervised(model, sample)["loss"] for sample in group]
        gradient = torch.autograd.grad(sum(total for total, _ in losses), [*model.trained.values()])
        gradients.append(torch.cat([g.flatten() for g in gradient]))
        counts.append(sum(count for _, count in losses))
    history = oracle.train(model, in_steps(samples, 8), limit=0.1, weight_decay=0)
    names = {name: hf_name(name) for name in model.trained}

    def renamed(key):
        prefix, _, name = key.rpartition("/")
        return f"{prefix}/{names[name]}" if name in names else key

    history = [{renamed(k): v for k, v in step.items() if k != "clip_factor"} for step in history]
    return history, oracle.noise_terms(gradients, counts)


@pytest.mark.parametrize("mode", MODES)
def test_agrees_with_the_oracle(two_ranks, mode):
    (history, _), (wanted, noise) = two_ranks[mode], expected("lora" in mode)
    gradient_keys = [key for key in wanted[0] if "grad" in key]
    if "bf16" in mode:
        assert_agree(history, wanted, rel=0.04)
        assert_agree(history[:1], [noise], rel=0.05, absolute=0.02)
    else:
        assert_agree(history, wanted, keys=gradient_keys)
        assert_agree(
            history, wanted, rel=3e-5
        )  # DeepSpeed and torch clip by limit / (norm + 1e-6).
        assert_agree(history[:1], [noise], rel=1e-5, absolute=1e-6)


def test_noise_scale_agrees_with_the_recipes(two_ranks, tmp_path):
    optimizer = {"_component_": "torch.optim.AdamW", "lr": 1e-3, "eps": 1e-4, "weight_decay": 0}
    layout = {"batch_size": 2, "gradient_accumulation_steps": 4, "dataset": data(24)}
    recipe = train(
        tmp_path, optimizer=optimizer, clip_grad_norm=0.1, log_noise_scale=True, **layout
    )
    for mode in ("ddp", "fsdp", *ZERO):
        keys = ["noise_scale/grad_sq", "noise_scale/trace"]
        assert_agree(two_ranks[mode][0], recipe.metrics, keys=keys, absolute=1e-6)


@pytest.mark.parametrize("mode", GUARDED)
def test_logging_changes_no_weight(two_ranks, mode):
    assert_same_weights(two_ranks[mode][1], two_ranks[f"{mode} alone"][1])


@pytest.mark.parametrize("mode", GUARDED)
def test_guards_skip(two_ranks, mode):
    history, weights = two_ranks[f"{mode} skip"]
    assert [step["skipped_steps"] for step in history[16:]] == [0, 1, 1, 2, 2, 2]
    assert all(weight.isfinite().all() for weight in weights.values())
    moment = "l2_norm/moment/model.norm.weight"
    assert history[-1][moment] < 2 * history[16][moment]
    assert history[-1]["grad_norm"] < 2 * history[16]["grad_norm"]


@pytest.mark.parametrize("mode", ["ddp", "zero 2"])
def test_guard_clips_to_the_baseline(two_ranks, mode):
    history, _ = two_ranks[f"{mode} clip"]
    assert history[19]["clip_factor"] == pytest.approx(0.01, rel=0.3)
    moment = "l2_norm/moment/model.norm.weight"
    assert history[19][moment] < 2 * history[18][moment]


def test_state_survives_a_resume_under_zero(two_ranks):
    assert two_ranks["resumed"][0] == two_ranks["saved"][0]


def test_an_engine_without_a_norm_is_refused(two_ranks):
    assert "compute_grad_norm=false" in two_ranks["refused"]


def _on_one_device(folder):
    from torchtune_gradnorm import SettingError
    from torchtune_gradnorm.hf import attach

    for options, arguments, words in [
        ({"clip_grad_norm": 1}, {}, "max_grad_norm"),
        (ALL, {"gradient_accumulation_steps": 1}, "gradient_accumulation_steps=2"),
    ]:
        with pytest.raises(SettingError, match=words):
            attach(build_trainer(folder, **arguments), **options)
    saving = {"save_strategy": "steps", "save_steps": 2}
    whole, _ = run_trainer(folder, report_to=["tensorboard"], **saving)
    return whole, run_trainer(folder, resume=str(folder / "checkpoint-2"), **saving)[0]


def test_one_device_with_tensorboard_resume_and_report(tmp_path):
    [(whole, resumed)] = launch(0, _on_one_device, tmp_path)
    assert_agree(whole, expected(False)[0], rel=3e-5)
    assert resumed == whole
    saved = json.loads((tmp_path / "checkpoint-3/trainer_state.json").read_text())
    assert saved["log_history"] == whole

    [events] = tmp_path.glob("runs/*/events*")
    tags = EventAccumulator(str(events)).Reload().Tags()["scalars"]
    assert {f"train/{key}" for key in whole[-1] if key != "step"} <= set(tags)
    assert len(list(tmp_path.glob("gradnorm/*.jsonl"))) == 1
    assert_agree(stored(tmp_path).metrics, whole, keys=["loss", "grad_norm", "noise_scale/trace"])
    assert "The present limit, 0.1, clips 100%" in "".join(write_report([tmp_path]))


@pytest.mark.parametrize(
    ("arguments", "steps"),
    [
        ({"logging_strategy": "epoch", "logging_steps": 500}, [3]),
        ({"logging_strategy": "epoch", "logging_steps": 3}, [3]),
        ({"logging_steps": 2, "logging_first_step": True}, [1, 2, 3]),
        ({"logging_steps": 500}, [3]),
    ],
)
def test_each_log_of_the_trainer_is_stored_and_so_is_the_last_step(tmp_path, arguments, steps):
    [(history, _)] = launch(0, functools.partial(run_trainer, tmp_path, {}, **arguments))
    records = stored(tmp_path)
    assert sorted(set(records.steps)) == steps
    norms = [metrics for metrics in records.metrics if "grad_norm" in metrics]
    assert_agree(norms, [expected(False)[0][n - 1] for n in steps], keys=["grad_norm", "loss"])
    assert all("grad_norm" in entry for entry in history)
    assert (records.start["planned_steps"], records.end["state"]) == (3, "finished")


def _with_misread_gradients(folder):
    from torchtune_gradnorm import SettingError

    trainer = build_trainer(folder, zero={"stage": 2})
    from torchtune_gradnorm.deepspeed import zero
    from torchtune_gradnorm.hf import attach

    zero._Stage1And2.gradients = lambda self: [torch.zeros(p.size) for p in self.parameters]
    attach(trainer)
    with pytest.raises(SettingError, match="we read a gradient norm of 0"):
        trainer.train()


def test_silent_zeros_are_caught_by_the_engines_own_norm(tmp_path):
    launch(1, _with_misread_gradients, tmp_path)


def _unfreezing(folder, in_optimizer):
    """At step 3 a callback unfreezes the first layer, and at step 4 its gradient is NaN."""
    from transformers import TrainerCallback

    from torchtune_gradnorm.hf import attach

    trainer, true_norms = build_trainer(folder, max_steps=5), []
    model = trainer.model
    layer = model.model.layers[0].requires_grad_(False)

    class Unfreeze(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 2:
                layer.requires_grad_(True)
                if in_optimizer:
                    trainer.optimizer.param_groups[0]["params"] += layer.parameters()
                layer.mlp.up_proj.weight.register_hook(
                    lambda g: g * (math.nan if state.global_step == 3 else 1)
                )

    def noting(*arguments, step=trainer.training_step):
        loss = step(*arguments)
        is_replay = len(true_norms) > trainer.state.global_step
        if trainer.accelerator.sync_gradients and not is_replay:
            true_norms.append(
                oracle.norm(*(p.grad for p in model.parameters() if p.grad is not None))
            )
        return loss

    trainer.training_step = noting
    trainer.add_callback(Unfreeze())
    attach(trainer, **ALL)
    trainer.train()
    return true_norms, all(p.isfinite().all() for p in model.parameters())


@pytest.mark.parametrize("in_optimizer", [True, False])
def test_layers_that_a_callback_unfreezes_are_measured_and_guarded(tmp_path, in_optimizer):
    [(true_norms, is_finite)] = launch(0, _unfreezing, tmp_path, in_optimizer)
    metrics = stored(tmp_path).metrics
    assert [step["grad_norm"] or math.nan for step in metrics] == pytest.approx(
        true_norms, nan_ok=True
    )
    assert ([step["skipped_steps"] for step in metrics], is_finite) == ([0, 0, 0, 1, 1], True)


def _refusals(folder):
    from transformers.distributed import DistributedConfig

    from torchtune_gradnorm import SettingError
    from torchtune_gradnorm.hf import attach

    trainer = build_trainer(folder)
    trainer.model.config.distributed_config = DistributedConfig(fsdp_size=2, ep_size=2)
    with pytest.raises(SettingError, match=r"log_noise_scale=True: .* ep_size=1"):
        attach(trainer, log_noise_scale=True)

    attach(trainer := build_trainer(folder, zero={"stage": 3}))
    sys.modules["deepspeed"].__version__ = "0.19.2"
    with pytest.raises(SettingError, match=r"0\.19\.2 is untested.*deepspeed==0\.20"):
        trainer.train()


def test_expert_parallel_noise_and_an_untested_deepspeed_are_refused(tmp_path):
    launch(1, _refusals, tmp_path)


def _zero_in_fp16(folder):
    """DeepSpeed's fp16 runs on a CPU once its accelerator says that it can."""
    os.environ["DS_ACCELERATOR"] = "cpu"
    from deepspeed.accelerator import get_accelerator

    from torchtune_gradnorm.hf import attach

    get_accelerator().is_fp16_supported = lambda: True
    get_accelerator().supported_dtypes = lambda: [torch.float, torch.bfloat16, torch.half]
    results = []
    for stage in (2, 3):
        fp16 = {"enabled": True, "initial_scale_power": 4, "loss_scale_window": 1}
        trainer = build_trainer(
            folder / str(stage), zero={"stage": stage, "top": {"fp16": fp16}}, fp16=True
        )
        attach(trainer)
        trainer.train()
        results.append((trainer.state.log_history[:3], trainer.deepspeed.optimizer.loss_scale))
    return results


def test_zero_goes_on_when_its_loss_scale_grows(tmp_path):
    for history, scale in launch(2, _zero_in_fp16, tmp_path)[0]:
        assert scale > 16
        assert_agree(history, expected(False)[0], rel=0.01, keys=["grad_norm"])
