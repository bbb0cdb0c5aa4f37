"""Whole SmolLM2 steps, logging included: each recipe beside its stock twin, on the same batches.

python benchmarks/whole_step.py gsm8k.jsonl
python benchmarks/whole_step.py gsm8k.jsonl --monitoring   # what each flag adds to our own step
"""

import argparse
import contextlib
import functools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from omegaconf import OmegaConf
from torchtune.training.metric_logging import DiskLogger

from torchtune_gradnorm.cli.tune import RECIPES
from torchtune_gradnorm.demo import random_weights

from common import bf16_products_in_fp32, row, run_recipe, smollm2

HERE = Path(__file__).parent
FLAGS = ["log_layer_norms=True", "log_optimizer_metrics=True", "log_noise_scale=True"]

LLAMA_1B = {"vocab_size": 128256, "num_layers": 16, "num_heads": 32, "num_kv_heads": 8}
LLAMA_1B |= {"embed_dim": 2048, "intermediate_dim": 8192, "max_seq_len": 8192}


class Clocked(DiskLogger):
    """Also notes the time after each step, and the most memory that a GPU has held."""

    def log_dict(self, payload, step):
        super().log_dict(payload, step)
        with (self.log_dir / "clock").open("a") as file:
            print(time.time(), torch.cuda.max_memory_allocated(), file=file)


def rows(tokenizer, data_files, pairs=False, repeat=0, packed=False):
    from torchtune_gradnorm.datasets import jsonl_dataset

    dataset = jsonl_dataset(tokenizer, data_files=data_files, packed=packed)
    if repeat:
        return [dataset[index % repeat] for index in range(len(dataset))]
    if not pairs:
        return dataset
    return [
        {
            f"{side}_{key}": dataset[index + offset][source]
            for offset, side in enumerate(("chosen", "rejected"))
            for key, source in (("input_ids", "tokens"), ("labels", "labels"))
        }
        for index in range(0, 400, 2)
    ]


@functools.cache
def random_llama():
    """A folder with random weights in the shapes of Llama-3.2-1B, whose own need a licence."""
    folder = tempfile.TemporaryDirectory()
    weights = random_weights({"_component_": "torchtune.models.llama3_2.llama3_2"} | LLAMA_1B, 0)
    torch.save(
        {name: (0.4 * w).bfloat16() for name, w in weights.items()}, f"{folder.name}/model.pt"
    )
    return folder


def config_for(recipe, args, folder):
    cfg = OmegaConf.load(HERE.parent / "configs/smollm2_135m.yaml")
    cfg.update(output_dir=folder, model_dir=smollm2(), device=args.device, dtype=args.dtype)
    cfg.update(max_steps_per_epoch=args.steps + 1, batch_size=args.batch_size)
    if getattr(args, "model", None) == "llama-1b":
        cfg.model.update(LLAMA_1B)
        cfg.checkpointer._component_ = "torchtune.training.FullModelTorchTuneCheckpointer"
        cfg.checkpointer.update(checkpoint_dir=random_llama().name, checkpoint_files=["model.pt"])
    cfg.metric_logger._component_ = "whole_step.Clocked"
    cfg.dataset = {"_component_": "whole_step.rows", "data_files": str(args.data.resolve())}
    schedule = "torchtune.training.lr_schedulers.get_cosine_schedule_with_warmup"
    cfg.lr_scheduler = {"_component_": schedule, "num_warmup_steps": 0}
    cfg.teacher_model, cfg.teacher_checkpointer = cfg.model, cfg.checkpointer
    cfg.ref_checkpointer = cfg.checkpointer
    cfg.kd_loss = {"_component_": "torchtune.modules.loss.ForwardKLWithChunkedOutputLoss"}
    if "lora" in recipe or "distillation" in recipe:
        cfg.model._component_ = "torchtune.models.llama3_2.lora_llama3_2"
        cfg.model.update(lora_attn_modules=["q_proj", "v_proj"], apply_lora_to_mlp=True)
        cfg.model.update(lora_rank=8, lora_alpha=16)
    if "dpo" in recipe:
        cfg.loss, cfg.dataset.pairs = {"_component_": "torchtune.rlhf.loss.DPOLoss"}, True
        cfg.batch_size //= 2
    if "qat" in recipe:
        quantizer = "torchtune.training.quantization.Int8DynActInt4WeightQATQuantizer"
        cfg.quantizer = {"_component_": quantizer, "groupsize": 32}
    if recipe.endswith("distributed"):
        cfg.batch_size //= 2
    OmegaConf.save(cfg, f"{folder}/config.yaml")
    return f"{folder}/config.yaml"


class Measured(NamedTuple):
    start: float  # Seconds from the command to the end of the first step.
    steps: np.ndarray  # Seconds for each later step.
    peak: float  # GiB on the GPU, or else in the largest process, loading and saving included.


def launch(recipe, args, *overrides, stock=False, make_config=config_for):
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
        launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2"]
        command = [sys.executable, *launcher * recipe.endswith("distributed"), __file__, "--worker"]
        command += [recipe, make_config(recipe, args, folder), f"dtype={args.dtype}", *overrides]
        environment = os.environ | {"TORCHTUNE_GRADNORM": str(int(not stock))}
        started = time.time()
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            output.seek(0)
            sys.exit(output.read())
        clock, on_gpu = np.loadtxt(f"{folder}/logs/clock", unpack=True)
    peak = on_gpu.max() or usage.ru_maxrss * 1024
    return Measured(clock[0] - started, np.diff(clock), peak / 2**30)


def work(recipe, config, *overrides):
    """Stock needs these to run at all on a CPU and on torchao 0.15. None is on a step's path."""
    from torchao.quantization.qat import api
    from torchtune import training

    api.FakeQuantizeConfig = api.IntxFakeQuantizeConfig
    if not torch.cuda.is_available():
        training.cleanup_before_training = training.log_memory_stats = lambda *_, **__: None
        training.get_memory_stats = lambda *_, **__: {}
        start = torch.distributed.init_process_group
        torch.distributed.init_process_group = lambda *_, **__: start("gloo")
    is_emulated = os.environ.get("BF16_PRODUCTS_IN_FP32") and "dtype=bf16" in overrides
    with bf16_products_in_fp32() if is_emulated else contextlib.nullcontext():
        run_recipe(recipe, config, *overrides)


def compare_with_stock(recipe, args, remarks="", both=(), own=(), make_config=config_for):
    sides = [], []
    for number in range(2 * args.rounds):
        stock = number % 4 in (1, 2)  # Ours, stock, stock, ours: drift cancels.
        overrides = [*both, *(() if stock else own)]
        sides[stock].append(launch(recipe, args, *overrides, stock=stock, make_config=make_config))
    ours, theirs = (Measured(*(np.mean(f) for f in zip(*runs, strict=True))) for runs in sides)
    row(
        f"`{recipe}`{remarks}",
        f"{ours.steps:.3g} s, {ours.peak:.1f} GiB",
        f"{theirs.steps:.3g} s, {theirs.peak:.1f} GiB",
        f"{theirs.steps / ours.steps:.2f}x",
    )
    if getattr(args, "start_up", False):
        times = (f"{side.start:.1f} s" for side in (ours, theirs))
        row("Start-up and first step", *times, f"{theirs.start / ours.start:.2f}x")


def beside_stock(args):
    own = [*FLAGS * args.all_on, *args.ours]
    remarks = f", {args.dtype}" + "".join(f", `{change}`" for change in [*args.both, *args.ours])
    for recipe in args.recipes:
        compare_with_stock(recipe, args, ", all flags on" * args.all_on + remarks, args.both, own)


def monitoring(args):
    """Every step has the same batch, and only every second one is measured."""
    halves = [f"batch_size={args.batch_size // 2}", "gradient_accumulation_steps=2"]
    cases = {
        "Layer and optimizer metrics": FLAGS[:2],
        "Noise scale, with accumulation": [FLAGS[2], *halves],
        "Noise scale, splitting the batch": [FLAGS[2]],
    }
    for name, overrides in cases.items():
        alternate = [
            "grad_stats_every_n_steps=2",
            "shuffle=False",
            f"dataset.repeat={args.batch_size}",
        ]
        times = launch(args.recipes[0], args, *overrides, *alternate).steps
        measured, plain = times[2::2], times[1::2]
        count = min(len(measured), len(plain) - 1)
        added = measured[:count] / ((plain[:count] + plain[1 : count + 1]) / 2) - 1
        error = 1.25 * added.std(ddof=1) / count**0.5
        row(f"`{args.recipes[0]}`", name, f"{np.median(added):+.1%} ± {error:.1%} of a step")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--worker"]:
        sys.exit(work(*sys.argv[2:]))
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="a JSON Lines file of questions and answers")
    parser.add_argument(
        "--recipes", nargs="+", choices=RECIPES, default=[r for r in RECIPES if "ppo" not in r]
    )
    parser.add_argument("--all-on", action="store_true", help="ours with all three flags on")
    parser.add_argument("--both", nargs="+", default=[], help="overrides for both sides")
    parser.add_argument("--ours", nargs="+", default=[], help="overrides for our side")
    parser.add_argument("--start-up", action="store_true", help="also show it")
    parser.add_argument("--monitoring", action="store_true")
    parser.add_argument("--model", choices=["smollm2", "llama-1b"], default="smollm2")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="fp32")
    parser.add_argument("--batch-size", type=int, default=4, help="sequences in a whole step")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=1)
    args = parser.parse_args()
    (monitoring if args.monitoring else beside_stock)(args)
