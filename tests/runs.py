"""Running recipes through `tune`, on a tiny model, and reading what they stored."""

import contextlib
import copy
import io
import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from omegaconf import OmegaConf

from torchtune_gradnorm.demo import random_weights

from ranks import launch

ROOT = Path(__file__).parent.parent
SHAPE = {"vocab_size": 131, "num_layers": 2, "num_heads": 4, "num_kv_heads": 2, "embed_dim": 32}
SHAPE |= {"intermediate_dim": 64, "max_seq_len": 256}
TIED = {"_component_": "torchtune.models.llama3_2.llama3_2", "scale_factor": 1} | SHAPE
UNTIED = {"_component_": "torchtune.models.llama3.llama3"} | SHAPE | {"vocab_size": 132}
LORA = TIED | {
    "_component_": "torchtune.models.llama3_2.lora_llama3_2",
    "lora_attn_modules": ["q_proj", "v_proj"],
    "apply_lora_to_mlp": True,
    "lora_rank": 3,
    "lora_alpha": 6,
}
TP_PLAN = {"_component_": "torchtune.models.llama3.base_llama_tp_plan"}
EVERYTHING = {"log_layer_norms": True, "log_optimizer_metrics": True}
COSINE = {
    "_component_": "torchtune.training.lr_schedulers.get_cosine_schedule_with_warmup",
    "num_warmup_steps": 2,
}


def start_weights(model=TIED, seed=0):
    return random_weights(model, seed)


def data(size=12, **keywords):
    return {"_component_": "parts.dataset", "size": size} | keywords


def random_start(model="${model}", seed=0):
    start = {"_component_": "torchtune_gradnorm.demo.RandomStart", "model": model, "seed": seed}
    return start | {"output_dir": "${output_dir}"}


def file_start(folder, model=TIED):
    """A checkpointer that stock torchtune can use too."""
    (folder / "start").mkdir(parents=True, exist_ok=True)
    torch.save(start_weights(model), folder / "start" / "model.pt")
    return {
        "_component_": "torchtune.training.FullModelTorchTuneCheckpointer",
        "checkpoint_dir": str(folder / "start"),
        "checkpoint_files": ["model.pt"],
        "model_type": "LLAMA3",
        "output_dir": "${output_dir}",
    }


def write_config(folder, **changes):
    cfg = {
        "output_dir": str(folder),
        "model": TIED,
        "checkpointer": random_start(),
        "tokenizer": {"_component_": "torchtune_gradnorm.demo.AsciiTokenizer", "max_seq_len": 256},
        "dataset": data(),
        "loss": {"_component_": "torchtune.modules.loss.CEWithChunkedOutputLoss"},
        # A large eps keeps Adam from turning rounding noise in tiny gradients into whole steps.
        "optimizer": {"_component_": "torch.optim.AdamW", "lr": 1e-3, "eps": 1e-4, "fused": True},
        "metric_logger": {
            "_component_": "torchtune.training.metric_logging.DiskLogger",
            "log_dir": "${output_dir}/logs",
        },
        "device": "cpu",
        "dtype": "fp32",
        "seed": 0,
        "shuffle": False,
        "epochs": 1,
        "max_steps_per_epoch": None,
        "batch_size": 4,
        "gradient_accumulation_steps": 1,
        "resume_from_checkpoint": False,
        "optimizer_in_bwd": False,
        "compile": False,
        "enable_activation_checkpointing": False,
    }
    folder.mkdir(parents=True, exist_ok=True)
    OmegaConf.save(cfg | changes, folder / "config.yaml")
    return str(folder / "config.yaml")


def tune(arguments, environment=()):
    """The `tune` command in this process: how it exited, and what it wrote to stderr."""
    os.environ.update(environment)
    from torchtune._cli.tune import main

    if os.environ.get("TORCHTUNE_GRADNORM") == "0":
        _let_stock_run_on_cpu()
    sys.argv = ["tune", *map(str, arguments)]
    with contextlib.redirect_stderr(io.StringIO()) as stderr:
        try:
            main()
        except SystemExit as exit_:
            return exit_.code, stderr.getvalue()
    return None, stderr.getvalue()


def _let_stock_run_on_cpu():
    from torchtune import training
    from torchtune.modules import peft

    training.cleanup_before_training = training.log_memory_stats = lambda *_, **__: None
    training.get_memory_stats = lambda **_: {}
    # On a CPU stock would merge the adapters into its live model when it saves, and so go wrong.
    merge = peft.get_merged_lora_ckpt
    peft.get_merged_lora_ckpt = lambda state, **rest: merge(copy.deepcopy(state), **rest)


def attempt(folder, recipe="full_finetune", ranks=0, overrides=(), environment=(), **changes):
    if not recipe.endswith((".py", "_distributed", "_single_device")):
        recipe += "_distributed" if ranks else "_single_device"
    config = changes.pop("config", None) or write_config(folder, **changes)
    results = launch(
        ranks, tune, ["run", recipe, "--config", config, *overrides], dict(environment)
    )
    [exit_code] = {code for code, _ in results}
    return SimpleNamespace(**vars(stored(folder)), exit=exit_code, stderr=results[0][1])


def train(*args, **keywords):
    result = attempt(*args, **keywords)
    assert not result.exit, result.exit
    return result


def edited_recipe(folder, old, new):
    source = (ROOT / "recipes/full_finetune.py").read_text()
    assert old in source
    (folder / "edited.py").write_text(source.replace(old, new))
    return str(folder / "edited.py")


def train_stock(folder, **keywords):
    """What stock torchtune logged at each step."""
    train(folder, environment={"TORCHTUNE_GRADNORM": "0"}, **keywords)
    lines = max((folder / "logs").glob("*.txt")).read_text().splitlines()
    pairs = [[pair.split(":") for pair in line.split("|")[1].split()] for line in lines]
    return [{name: float(value) for name, value in line} for line in pairs]


def stored(folder):
    """The latest run's records, read as docs/records.md describes them."""
    files = sorted(folder.glob("gradnorm/*.jsonl"))
    records = []
    for line in files[-1].read_text().splitlines() if files else ():
        record = json.loads(line, parse_constant=pytest.fail)
        if record["type"] == "start":
            records = [earlier for earlier in records if earlier["step"] <= record["step"]]
        records.append(record)
    metrics = [record for record in records if record["type"] == "metrics"]
    return SimpleNamespace(
        start=records[0]["start"] if records else None,
        end=records[-1].get("end") if records else None,
        steps=[record["step"] for record in metrics],
        metrics=[record["metrics"] for record in metrics],
        incidents=[record["incident"] for record in records if record["type"] == "incident"],
    )


def saved_weights(folder, epoch=0, pattern="model-*"):
    [file] = (folder / f"epoch_{epoch}").glob(pattern)
    return torch.load(file)


def timeless(history):
    return [{k: v for k, v in step.items() if "tokens_per_second" not in k} for step in history]


def assert_agree(history, expected, rel=1e-5, absolute=1e-9, keys=None):
    """Each of `expected`'s values, or those of `keys`, stands in `history` too."""
    assert len(history) == len(expected) > 0
    for step, wanted in zip(history, timeless(expected), strict=True):
        wanted = {key: wanted[key] for key in keys or wanted}
        found = {key: step[key] for key in wanted}
        for key in [key for key in wanted if wanted[key] is None]:  # Stored as not finite.
            assert found.pop(key) is wanted.pop(key)
        assert found == pytest.approx(wanted, rel=rel, abs=absolute)


def assert_same_weights(first, second, tolerance=0.0):
    torch.testing.assert_close(dict(first), dict(second), rtol=0, atol=tolerance)


def in_steps(samples, size):
    return [samples[start : start + size] for start in range(0, len(samples) - size + 1, size)]
