"""The Trainer adapter on SmolLM2, under one ZeRO stage (0 for DDP).

DS_ACCELERATOR=cpu torchrun --nproc_per_node 2 benchmarks/trainer.py gsm8k.jsonl --stage 2

The adapter's share is the time spent inside its own functions, logging included, over the rest.
"""

import argparse
import contextlib
import statistics
import sys
import tempfile
import time
from collections import Counter

import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_grad
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

from torchtune_gradnorm import GradMonitor
from torchtune_gradnorm.datasets import jsonl_dataset
from torchtune_gradnorm.hf import attach, callback
from torchtune_gradnorm.hf.callback import _GradCallback
from torchtune_gradnorm.monitor.micro_batch_hooks import MicroBatchNormHooks
from torchtune_gradnorm.tokenizer import ChatMLTokenizer

from common import compare, medians, row, smollm2

spent = Counter()


def clock(owner, name, first=lambda *_: None):
    """Add the time in a method to `spent`. `first` runs before it, and counts for neither side."""
    method = getattr(owner, name)

    def timed(*arguments, **keywords):
        started = time.perf_counter()
        first(*arguments)
        spent["neither"] += (resumed := time.perf_counter()) - started
        result = method(*arguments, **keywords)
        spent["ours"] += time.perf_counter() - resumed
        return result

    setattr(owner, name, timed)


class Steps(TrainerCallback):
    def __init__(self):
        self.shares, self.started = [], None

    def on_step_begin(self, *_, **__):
        if self.started:
            rest = time.perf_counter() - self.started - spent["neither"] - spent["ours"]
            self.shares.append(spent["ours"] / rest)
        spent.clear()
        self.started = time.perf_counter()


def main(args, folder):
    times = {}

    def before_measuring(adapter):
        dist.barrier()  # Waiting for the slower rank is the step's time, not ours.
        if args.stage and not times:
            model, source = trainer.model, adapter.monitor._source
            monitor = GradMonitor(model, trainer.optimizer, source=source, log_layer_norms=True)

            def ours():
                monitor.before_step()
                monitor.after_step()

            def gathering():
                for gradient in map(safe_get_full_grad, source.tensors):
                    (
                        gradient.norm().item(),
                        gradient.abs().mean().item(),
                        gradient.abs().max().item(),
                    )

            times.update(medians({"ours": ours, "gathering": gathering}, 3, wait=dist.barrier))

    clock(_GradCallback, "_before_step", before_measuring)
    after_step = "_after_step" if args.stage else "on_optimizer_step"
    clock(_GradCallback, after_step, lambda *_: dist.barrier())
    clock(_GradCallback, "log")
    clock(callback, "add_micro_batch")
    clock(MicroBatchNormHooks, "_read")

    automatic = (
        "train_micro_batch_size_per_gpu",
        "gradient_accumulation_steps",
        "gradient_clipping",
    )
    zero = dict.fromkeys(automatic, "auto") | {"zero_optimization": {"stage": args.stage}}
    arguments = TrainingArguments(
        folder, per_device_train_batch_size=2, max_steps=args.steps + 2, logging_steps=1,
        save_strategy="no", use_cpu=not torch.cuda.is_available(), remove_unused_columns=False,
        disable_tqdm=True, deepspeed=zero if args.stage else None,
    )  # fmt: skip

    def collate(rows):
        def padded(key, filler):
            tensors = [torch.tensor(row[key]) for row in rows]
            return torch.nn.utils.rnn.pad_sequence(tensors, True, filler)

        return {"input_ids": padded("tokens", 2), "labels": padded("labels", -100)}

    dataset = jsonl_dataset(ChatMLTokenizer(f"{smollm2()}/tokenizer.json"), data_files=args.data)
    model, steps = AutoModelForCausalLM.from_pretrained(smollm2(), dtype=torch.float32), Steps()
    trainer = Trainer(model, arguments, collate, dataset, callbacks=[steps])
    attach(trainer, log_layer_norms=True, log_optimizer_metrics=True, log_noise_scale=True)
    with contextlib.redirect_stdout(sys.stderr):
        trainer.train()
    title = f"Trainer, ZeRO {args.stage}" if args.stage else "Trainer, DDP"
    share = statistics.median(steps.shares[1:])
    row(title, "All flags on", f"{share:+.1%} of a step")
    if times:
        compare(title, "Layer statistics", times)
    dist.barrier()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="a JSON Lines file of questions and answers")
    parser.add_argument("--stage", type=int, choices=range(4), default=2)
    parser.add_argument("--steps", type=int, default=5)
    with tempfile.TemporaryDirectory() as folder:
        main(parser.parse_args(), folder)
