import math
import re
from dataclasses import fields
from pathlib import Path

import pytest
import torch
import torchtune
from omegaconf import OmegaConf
from torchtune._recipe_registry import get_all_recipes

from torchtune_gradnorm import SettingError
from torchtune_gradnorm.core.options import OPTION_KEYS
from torchtune_gradnorm.training.settings import COMPONENT_KEYS, KNOWN_KEYS, Settings
from torchtune_gradnorm.training.spelling import unused_keys
from torchtune_gradnorm.tune_cli import RECIPES

from runs import LORA, ROOT, TP_PLAN, assert_agree, attempt, data, stored, train, write_config

STOCK = Path(torchtune.__file__).parent.parent / "recipes"


def settings(text):
    base = "output_dir: out\nepochs: 1\nbatch_size: 2\nmodel: {}\n"
    return Settings.from_config(OmegaConf.merge(OmegaConf.create(base), OmegaConf.create(text)))


@pytest.mark.parametrize(
    ("typed", "value"),
    [(typed, 1.0) for typed in ("1", "1.0", "1.", "+1", "1e0", "1E0", '"1.0"', "' 1 '")]
    + [("1e-1", 0.1), (".5", 0.5)]
    + [(typed, math.inf) for typed in ("inf", ".inf", "Inf", "'Infinity'")]
    + [
        (typed, None)
        for typed in ("null", "None", "none", "NULL", "False", "false", "~", "", "off")
    ],
)
def test_limits_as_people_type_them(typed, value):
    assert settings(f"clip_grad_norm: {typed}").options.clip_grad_norm == value


@pytest.mark.parametrize(
    "typed", ["0", "0.0", "-1", "nan", ".nan", "-inf", "True", "yes", "big", "1,0", "[1]", "{a: 1}"]
)
def test_limits_that_are_refused(typed):
    with pytest.raises(SettingError, match=r"^clip_grad_norm=.*positive number"):
        settings(f"clip_grad_norm: {typed}")


def test_other_keys_as_people_type_them():
    typed = settings(
        "log_layer_norms: 'TRUE'\nlog_grad_norm: 'false'\ngrad_stats_by: ' Block'\n"
        "log_every_n_steps: 1e1\non_grad_spike: SKIP\nmax_steps_per_epoch: None\ndtype: BF16"
    )
    assert (typed.options.log_layer_norms, typed.options.log_grad_norm) == (True, False)
    assert (typed.options.grad_stats_by, typed.options.on_grad_spike) == ("block", "skip")
    assert typed.options.grad_stats_every_n_steps == 10
    assert (typed.max_steps_per_epoch, typed.dtype) == (None, "bf16")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("clip_grad_nrom", "clip_grad_norm"),
        ("Clip_Grad_Norm", "clip_grad_norm"),
        ("clip-grad-norm", "clip_grad_norm"),
        ("max_grad_norm", "clip_grad_norm"),
        ("log_gradnorm", "log_grad_norm"),
        ("log_layer_norm", "log_layer_norms"),
        ("on_non_finite_grad", "on_nonfinite_grad"),
        ("grad_stats_every_n_step", "grad_stats_every_n_steps"),
        ("val_dataset", "dataset_val"),
    ],
)
def test_near_misses_are_refused_with_the_right_name(typed, meant):
    with pytest.raises(SettingError, match=f"^{typed}=1: .*use {meant}"):
        settings(f"{typed}: 1")


def test_other_unknown_keys_are_the_users_own():
    own = (
        "notes: x\nsave_every_n_steps: 5\ndataset_eval: a\nlog_param_norm: 1\nclip_grad_value: 1\n"
    )
    referred_to = "max_grad_norm: 2\nclip_grad_norm: ${max_grad_norm}"
    assert settings(own + referred_to).options.clip_grad_norm == 2


def test_every_stock_config_passes_and_every_key_that_stock_reads_is_read():
    configs = [c for r in get_all_recipes() if r.name in RECIPES for c in r.configs]
    configs = [config for config in configs if not config.name.startswith("gradnorm/")]
    assert len(configs) == 136
    unused = set()
    for config in configs:
        cfg = OmegaConf.load(STOCK / "configs" / config.file_path)
        parsed = Settings.from_config(cfg)
        parsed.refuse_unfit("cuda", 8)
        unused.update(unused_keys(cfg, KNOWN_KEYS, ""))
        for key in fields(Settings)[2:]:
            if cfg.get(key.name) is not None:
                assert getattr(parsed, key.name) == cfg[key.name]
    assert unused == {"fsdp"}  # Stock does not read it either.

    stock_source = "".join((STOCK / f"{name}.py").read_text() for name in RECIPES)
    read_by_stock = set(re.findall(r'\bcfg\.(?:get\(\s*")?(\w+)', stock_source)) - {"get"}
    files = [*ROOT.glob("torchtune_gradnorm/training/*.py"), *ROOT.glob("recipes/*.py")]
    users = "".join(file.read_text() for file in files if file.name != "settings.py")
    used = {key.name for key in fields(Settings) if f"settings.{key.name}" in users}
    used |= {key for key in COMPONENT_KEYS if f'"{key}"' in users}
    assert read_by_stock - used - set(OPTION_KEYS) == set()


ADAMW = {"_component_": "torch.optim.AdamW"}
NO_MODEL = {"checkpointer": {"_component_": "pytest.fail"}}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"clip_grad_norm": -1}, ["clip_grad_norm=-1", "positive"]),
        ({"on_grad_spike": "stop"}, ["on_grad_spike='stop'", "warn, clip, skip, ignore"]),
        ({"optimizer_in_bwd": True, "clip_grad_norm": 1}, ["optimizer_in_bwd=False"]),
        ({"optimizer_in_bwd": True, "on_grad_spike": "skip"}, ["on_grad_spike=warn"]),
        ({"optimizer_in_bwd": True, "gradient_accumulation_steps": 2}, ["optimizer_in_bwd=False"]),
        ({"dataset": data(3), "batch_size": 2, "gradient_accumulation_steps": 2}, ["3 ", "the 4 "]),
        ({"fsdp_cpu_offload": True}, ["CUDA", "fsdp_cpu_offload=False"]),
        ({"enable_activation_offloading": True, "enable_activation_checkpointing": True}, ["CUDA"]),
        ({"device": "cuda:99"}, ["device='cuda:99'", "device=cpu"]),
        ({"optimizer": ADAMW | {"LR": 1}}, ["optimizer.LR=1", "use lr."]),
        ({"optimizer": ADAMW | {"learning_rate": 1}}, ["optimizer.learning_rate=1", "lr, betas"]),
        ({"metric_logger": {"_component_": "tensorboard"}}, ["metric_logger=", "dotted path"]),
        ({"dataset_val": {"size": 3}}, ["dataset_val._component_="]),
        ({"dtype": "fp16"}, ["dtype='fp16'", "bf16"]),
        ({"tensor_parallel_dim": 2, "tensor_parallel_plan": TP_PLAN}, ["number of ranks"]),
        ({"tensor_parallel_dim": 2, "model": LORA}, ["LoRA"]),
        ({"optimizer": {"_component_": "absent.AdamW"}}, ["optimizer='absent.AdamW'", "install"]),
        ({"resume_from_checkpoint": True}, ["recipe_state.pt"]),
        ({"run_val_every_n_steps": 2}, ["dataset_val"]),
        ({"epochs": "???"}, ["epochs=..."]),
        ({"epochs": "${nowhere}"}, ["nowhere"]),
    ],
)
def test_refusals_are_one_line_and_come_before_the_model(tmp_path, changes, words):
    line = attempt(tmp_path, **NO_MODEL | changes).exit
    assert "\n" not in line
    assert all(word in line for word in words), line


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_a_missing_gpu_is_not_replaced_by_the_cpu(tmp_path):
    assert "device='cuda': this machine has no" in attempt(tmp_path, device="cuda").exit


@pytest.mark.parametrize(
    ("recipe", "changes", "words"),
    [
        ("full_finetune", {"optimizer": ADAMW | {"lr": -1}}, "optimizer: Invalid learning rate"),
        ("full_finetune", {"optimizer": ADAMW | {"betas": "0.9,0.95"}}, "a list goes in brackets"),
        ("full_finetune", {"model": LORA}, "use a LoRA recipe"),
        ("lora_finetune", {"model": LORA | {"lora_attn_modules": ["q_proj", "o_proj"]}}, "output_"),
        ("lora_finetune", {"model": LORA | {"lora_attn_modules": "q_proj,v_proj"}}, "brackets"),
    ],
)
def test_a_wrong_section_is_refused_before_the_first_step(tmp_path, recipe, changes, words):
    run = attempt(tmp_path, recipe, **changes)
    assert words in run.exit
    assert "\n" not in run.exit
    assert run.steps == []


def test_keys_that_nothing_uses_are_named(tmp_path):
    slips = ["lr=1", "Epochs=2", "optimzer.lr=1", "notes=x", "root.size=12"]
    run = train(tmp_path, overrides=[*slips, "dataset.size=${root.size}"])
    [warning] = [line for line in run.stderr.splitlines() if line.startswith("warning")]
    assert warning == (
        "warning: this recipe does not use lr (did you mean optimizer.lr?), "
        "Epochs (did you mean epochs?), optimzer (did you mean optimizer?), notes."
    )
    assert unused_keys(OmegaConf.create({"a": 1, "b": 1}), [], 'cfg.a + cfg.get("b")') == []


def test_quoted_numbers_and_a_home_folder(tmp_path):
    clean = train(tmp_path, optimizer=ADAMW | {"lr": 0.01, "betas": [0.8, 0.9]})
    quoted = ADAMW | {"lr": "1e-2", "betas": ["0.8", ".9"]}
    train(tmp_path, environment={"HOME": str(tmp_path)}, output_dir="~/out", optimizer=quoted)
    assert_agree(stored(tmp_path / "out").metrics, clean.metrics, rel=0)
    assert (tmp_path / "out/epoch_0").is_dir()


def test_config_as_windows_saves_it(tmp_path):
    file = Path(write_config(tmp_path, clip_grad_norm=0.5))
    clean = attempt(tmp_path, config=file).metrics
    file.write_bytes(b"\xef\xbb\xbf\r\n" + file.read_bytes().replace(b"\n", b" \r\n"))
    assert [m["clip_factor"] for m in attempt(tmp_path, config=file).metrics] == [
        m["clip_factor"] for m in clean
    ]
    assert len(list(tmp_path.glob("gradnorm/*.jsonl"))) == 2
