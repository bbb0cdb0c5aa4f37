import math
import pydoc
import re
import sys
from dataclasses import fields
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch
import torch.distributed as dist
import torchtune
from omegaconf import OmegaConf
from torch.torch_version import TorchVersion
from torchtune._recipe_registry import get_all_recipes

from torchtune_gradnorm import SettingError
from torchtune_gradnorm.cli.tune import RECIPES
from torchtune_gradnorm.monitor.options import OPTION_KEYS
from torchtune_gradnorm.training.checkpoint.fingerprint import Fingerprint
from torchtune_gradnorm.training.config.file import read_config
from torchtune_gradnorm.training.config.settings import KNOWN_KEYS, Settings
from torchtune_gradnorm.training.config.spelling import unused_keys

from ranks import launch
from runs import (
    COSINE,
    LORA,
    TP_PLAN,
    assert_agree,
    attempt,
    data,
    stored,
    train,
    tune,
    write_config,
)

SUPERVISED = [name for name in RECIPES if "ppo" not in name]  # test_ppo.py has the other.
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
        "notes: x\nsave_every_n_epochs: 5\ndataset_eval: a\nlog_param_norm: 1\nclip_grad_value: 1\n"
    )
    referred_to = "max_grad_norm: 2\nclip_grad_norm: ${max_grad_norm}"
    assert settings(own + referred_to).options.clip_grad_norm == 2


def test_every_stock_config_passes_and_every_key_that_stock_reads_is_known():
    configs = [c for r in get_all_recipes() if r.name in SUPERVISED for c in r.configs]
    configs = [config for config in configs if not config.name.startswith("gradnorm/")]
    assert len(configs) == 136
    unused = set()
    for config in configs:
        cfg = OmegaConf.load(STOCK / "configs" / config.file_path)
        parsed = Settings.from_config(cfg)
        parsed.refuse_unfit("cuda", 8)
        if "vision" not in cfg.model._component_:  # Those import torchvision.
            (fingerprint := Fingerprint({})).add_section("model", cfg.model)
            builder = pydoc.locate(cfg.model._component_)  # Llama 3.3's is an alias of 3.1's.
            name = getattr(builder, "__name__", cfg.model._component_)
            assert fingerprint.parts["model"]["_component_"] in name
        unused.update(unused_keys(cfg, KNOWN_KEYS, ""))
        for key in fields(Settings)[2:]:
            if cfg.get(key.name) is not None:
                assert getattr(parsed, key.name) == cfg[key.name]
    assert unused == {"fsdp"}  # Stock does not read it either.

    stock_source = "".join((STOCK / f"{name}.py").read_text() for name in SUPERVISED)
    read_by_stock = set(re.findall(r'\bcfg\.(?:get\(\s*")?(\w+)', stock_source)) - {"get"}
    assert read_by_stock - set(KNOWN_KEYS) == set()


def _keys_that_are_read(folder):
    """Outside the code that only checks them. The runs take the branches that need other keys."""
    from test_methods import METHODS
    from torchtune import training

    from torchtune_gradnorm.training.config import components

    read = set()

    def noting(self, name):
        caller = sys._getframe(1).f_globals["__name__"]
        if not caller.endswith((".settings", "dataclasses")):
            read.add(name)
        return object.__getattribute__(self, name)

    Settings.__getattribute__ = noting
    for name in ("build", "find"):
        function = getattr(components, name)
        setattr(
            components,
            name,
            lambda key, *a, _f=function, **k: _note_use(read, key) or _f(key, *a, **k),
        )
    training.setup_torch_profiler = lambda **_: (
        read.add("profiler") or (training.DummyProfiler(), MagicMock())
    )
    dist.init_process_group("gloo")
    full = {
        "lr_scheduler": COSINE,
        "dataset_val": data(2),
        "ac_mode": "selective",
        "profiler": {"enabled": True},
    }
    cases = [
        ("full_finetune_distributed", full),
        ("full_finetune_distributed", {"tensor_parallel_dim": 2, "tensor_parallel_plan": TP_PLAN}),
    ]
    cases += [
        METHODS["full dpo"],
        METHODS["qat"],
        ("knowledge_distillation_distributed", METHODS["distillation"][1]),
    ]
    for number, (recipe, changes) in enumerate(cases):
        config = write_config(
            folder / f"{number}-{dist.get_rank()}", output_dir=str(folder / str(number)), **changes
        )
        assert tune(["run", recipe, "--config", config])[0] is None
    return read


def _note_use(read, key):
    if sys._getframe(2).f_code.co_name not in ("_refuse_unknown_keywords", "add_section"):
        read.add(key)


def test_every_key_that_we_accept_is_read_by_some_run(tmp_path):
    read = launch(2, _keys_that_are_read, tmp_path)[0]
    assert set(KNOWN_KEYS) - set(OPTION_KEYS) - read == set()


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


def test_offloaded_gradients_are_not_stepped_in_backward_where_torch_reads_them_too_early(
    monkeypatch,
):
    typed = "optimizer_in_bwd: True\nfsdp_cpu_offload: True"
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.13.0+cpu"))
    assert settings(typed).fsdp_cpu_offload
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.12.1+cu130"))
    with pytest.raises(SettingError, match=r"install torch 2\.13"):
        settings(typed)


@pytest.mark.parametrize("text", ["1.10", "010", "12:30", "on", "1e3", "1_000", "a: b", "run #2"])
@pytest.mark.parametrize("in_file", [False, True])
def test_text_stays_as_typed_and_a_quoted_number_is_a_number(tmp_path, monkeypatch, text, in_file):
    spelled = f"'{text}'" if " " in text else text
    (tmp_path / "my.yaml").write_text(
        f"output_dir: {spelled if in_file else 'out'}\noverwrite_output_dir: off\n"
        "tokenizer:\n  _component_: torchtune_gradnorm.tokenizer.ChatMLTokenizer\n"
        f"  path: ~/t.json\n  system_prompt: ~/ is home\n  max_seq_len: '64'\n"
        "dataset:\n  _component_: torchtune_gradnorm.datasets.jsonl_dataset\n"
        f"  data_files: [{spelled}]\n  packed: off\n"
    )
    overrides = [] if in_file else [f"output_dir={text}", f"tokenizer.system_prompt={text}"]
    monkeypatch.setattr(sys, "argv", ["recipe", "--config", str(tmp_path / "my.yaml"), *overrides])
    cfg = read_config()
    assert (cfg.output_dir, cfg.dataset.data_files) == (text, [text])
    assert cfg.tokenizer.system_prompt == ("~/ is home" if in_file else text)
    assert (cfg.tokenizer.path, cfg.tokenizer.max_seq_len) == (str(Path.home() / "t.json"), 64)
    assert cfg.overwrite_output_dir is cfg.dataset.packed is False
