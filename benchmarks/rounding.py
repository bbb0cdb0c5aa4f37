"""SmolLM2's validation loss by wall time: stock in bf16, stochastic rounding in bf16, and fp32.

python benchmarks/rounding.py gsm8k.jsonl
"""

import argparse
import gc
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from omegaconf import OmegaConf
from torchtune.modules import TransformerDecoder
from whole_step import Clocked, config_for, launch

from torchtune_gradnorm.datasets import jsonl_dataset
from torchtune_gradnorm.tokenizer import ChatMLTokenizer

from common import row

HELD_OUT = 16
RECIPE = "full_finetune_single_device"
SIDES = {"stock": ["dtype=bf16"], "ours": ["dtype=bf16", "update_rounding=stochastic"], "fp32": []}


class Validating(Clocked):
    """Stock cannot validate, so this logger does it for every side, off the clock."""

    def __init__(self, log_dir, tokenizer, data_files, at):
        super().__init__(log_dir)
        tokenizer = ChatMLTokenizer(tokenizer["path"], tokenizer["system_prompt"])
        self.rows, self.at = jsonl_dataset(tokenizer, data_files=data_files), list(at)
        self.seconds, self.since = 0.0, None
        self.hook = torch.nn.modules.module.register_module_forward_pre_hook(self.start_clock)

    def start_clock(self, *_):
        self.since = time.perf_counter()
        self.hook.remove()

    @torch.no_grad()
    def log_dict(self, payload, step):
        super().log_dict(payload, step)
        self.seconds += time.perf_counter() - self.since
        if step in self.at:
            [model] = (found for found in gc.get_objects() if type(found) is TransformerDecoder)
            losses = []
            for index in range(len(self.rows)):
                tokens, labels = (torch.tensor(self.rows[index][k]) for k in ("tokens", "labels"))
                logits = model(tokens[None])
                logits = torch.cat(logits, dim=1) if isinstance(logits, list) else logits
                each = F.cross_entropy(logits[0, :-1].float(), labels[1:], reduction="none")
                losses += each[labels[1:] != -100].tolist()
            with Path(os.environ["CURVE_FILE"]).open("a") as file:
                print(self.seconds, np.mean(losses), file=file)
        self.since = time.perf_counter()


def constant_rate(*arguments):
    cfg = OmegaConf.load(path := config_for(*arguments))
    del cfg.lr_scheduler
    OmegaConf.save(cfg, path)
    return path


def curve(args, folder, side, rate, seed):
    """Rows of seconds and validation loss."""
    os.environ["CURVE_FILE"] = file = f"{folder}/{side}_{rate}_{seed}"
    early = [1, 2, 3, 4, 6, 8, 12, 16, 22] * (side == "ours" and rate == args.rates[0])
    logger = [
        "metric_logger._component_=rounding.Validating",
        f"metric_logger.at={[*early, args.steps + 1]}",
    ]
    logger += [
        "metric_logger.tokenizer.path=${tokenizer.path}",
        f"metric_logger.data_files={folder}/held_out.jsonl",
    ]
    logger += ["metric_logger.tokenizer.system_prompt=${tokenizer.system_prompt}"]
    # Stock has one order for all seeds, so each seed gets a file in its own order.
    data = [f"dataset.data_files={folder}/{seed}.jsonl", "shuffle=False", f"optimizer.lr={rate}"]
    is_stock = side == "stock"
    launch(RECIPE, args, *logger, *data, *SIDES[side], stock=is_stock, make_config=constant_rate)
    return np.loadtxt(file, ndmin=2)


def seconds_to(loss, curves):
    return min(
        (seconds for own in curves for seconds, found in own if found <= loss), default=np.inf
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="a JSON Lines file of questions and answers")
    parser.add_argument("--rates", type=float, nargs="+", default=[2e-5, 1e-4, 3e-4])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--device", default="cpu")
    parser.set_defaults(steps=29, dtype="fp32")
    args = parser.parse_args()
    lines = args.data.read_text().splitlines(keepends=True)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "held_out.jsonl").write_text("".join(lines[:HELD_OUT]))
        row("Rate, seed", "Stock, bf16 | Stochastic, bf16", "fp32", "Gap closed")
        for seed in args.seeds:
            order = np.random.default_rng(seed).permutation(lines[HELD_OUT:])
            Path(folder, f"{seed}.jsonl").write_text("".join(order))
            runs = {}
            for rate in args.rates:
                runs[rate] = {side: curve(args, folder, side, rate, seed) for side in SIDES}
                stock, ours, fp32 = (runs[rate][side][-1, 1] for side in SIDES)
                closed = f"{(stock - ours) / (stock - fp32):.0%}"
                row(f"{rate:g}, {seed}", f"{stock:.3f} | {ours:.3f}", f"{fp32:.3f}", closed)
            best = min(args.rates, key=lambda rate: runs[rate]["stock"][-1, 1])
            for rate in (args.rates[0], best):
                seconds, loss = runs[rate]["stock"][-1]
                ours = seconds_to(loss, [own["ours"] for own in runs.values()])
                print(
                    f"Stock at {rate:g} takes {seconds:.1f} s to {loss:.3f}, and we {ours:.1f} s."
                )
