"""What the monitor costs in Lightning, Accelerate and TRL, on SmolLM2 in fp32.

python benchmarks/frameworks.py gsm8k.jsonl

A share of a step is the time inside the integration, logging included, over the rest of the step.
Two whole runs would differ by more than that from noise alone.
"""

import argparse
import functools
import inspect
import itertools
import json
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path

import datasets
import lightning
import torch
import transformers
import trl
from accelerate import Accelerator
from lightning.pytorch.loops.optimization.automatic import Closure
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.utilities import grad_norm
from torch.optim.optimizer import register_optimizer_step_post_hook

from torchtune_gradnorm import GradMonitor
from torchtune_gradnorm.hf import attach, samples
from torchtune_gradnorm.hf.callback import _GradCallback
from torchtune_gradnorm.lightning import GradMonitorCallback, _Fit
from torchtune_gradnorm.monitor.sample_losses import SampleLosses

from common import compare, medians, row, silenced, smollm2

BATCH_SIZE = 4


class Stopwatch:
    """Time counts for the side of the innermost clocked method, as each side calls the other."""

    def __init__(self):
        self.sides, self.spent, self.since, self.shares = ["theirs"], Counter(), 0.0, []

    def _note(self):
        now = time.perf_counter()
        self.spent[self.sides[-1]] += now - self.since
        self.since = now

    def clock(self, side, owner, *names):
        """With no `names`, all of the class's own methods that run within a step."""
        own = (name for name, value in vars(owner).items() if inspect.isfunction(value))
        for name in names or [name for name in own if name not in ("train", "__init__")]:
            setattr(owner, name, self._clocked(side, getattr(owner, name)))

    def _clocked(self, side, method):
        @functools.wraps(method)
        def clocked(*arguments, **keywords):
            self._note()
            self.sides.append(side)
            try:
                return method(*arguments, **keywords)
            finally:
                self._note()
                self.sides.pop()

        return clocked

    def lap(self, *_):
        self._note()
        self.shares.append(self.spent["ours"] / self.spent["theirs"])
        self.spent.clear()


def load_model():
    return transformers.AutoModelForCausalLM.from_pretrained(smollm2(), dtype=torch.float32).train()


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 2e-5, fused=True)


def batches(texts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2())

    def collate(rows):
        batch = dict(tokenizer(rows, padding=True, return_tensors="pt"))
        return batch | {"labels": batch["input_ids"].where(batch["attention_mask"] == 1, -100)}

    return torch.utils.data.DataLoader(texts, BATCH_SIZE, collate_fn=collate)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = load_model()

    def training_step(self, batch):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return adamw(self)


def fit(module, texts, **arguments):
    settings = {"devices": 1, "max_epochs": 1, "log_every_n_steps": 1}
    trainer = lightning.Trainer(enable_checkpointing=False, **settings, **arguments)
    trainer.fit(module, batches(texts))


def in_lightning(texts, folder):
    logger = lightning.pytorch.loggers.CSVLogger(folder)
    fit(Module(), texts, callbacks=GradMonitorCallback(), logger=logger)


def in_accelerate(texts, folder):
    accelerator, model = Accelerator(), load_model()
    model, optimizer, loader = accelerator.prepare(model, adamw(model), batches(texts))
    monitor = GradMonitor(model, optimizer, output_dir=folder)
    for batch in loader:
        accelerator.backward(loss := model(**batch).loss)
        monitor.step({"loss": loss})
        optimizer.zero_grad()


def in_trl(texts, folder):
    config = trl.SFTConfig(
        folder, per_device_train_batch_size=BATCH_SIZE, num_train_epochs=1, logging_steps=1,
        bf16=False, gradient_checkpointing=False, save_strategy="no",
        use_cpu=not torch.cuda.is_available(),
    )  # fmt: skip
    dataset = datasets.Dataset.from_dict({"text": texts})
    attach(trainer := trl.SFTTrainer(load_model(), config, train_dataset=dataset))
    trainer.train()


def layer_norms(dtype):
    """Each side ends with values that are ready for a logger."""
    times = {}

    class Timed(Module):
        def on_before_optimizer_step(self, optimizer):
            monitor = GradMonitor(self, optimizer, log_layer_norms=True, on_divergence="ignore")
            contenders = {
                "ours": lambda: (monitor.before_step(), monitor.after_step()),
                "Lightning's `grad_norm`": lambda: [*map(float, grad_norm(self, 2).values())],
                "that with `log_dict`": lambda: self.log_dict(grad_norm(self, 2)),
            }
            times.update(medians(contenders, 21))

    with silenced():
        fit(Timed().to(dtype), ["One short step."], logger=False)
    return times


def shares_of_a_step(texts):
    watch = Stopwatch()
    for owner in (GradMonitorCallback, _Fit, _GradCallback):
        watch.clock("ours", owner)
    watch.clock("ours", GradMonitor, "step", "before_step", "after_step")
    watch.clock("ours", SampleLosses, "add")
    watch.clock("ours", samples, "token_losses")
    watch.clock("theirs", Strategy, "backward", "optimizer_step")
    watch.clock("theirs", Closure, "__call__")
    watch.clock("theirs", Accelerator, "backward")
    watch.clock("theirs", trl.SFTTrainer, "training_step", "log")
    watch.clock("theirs", torch.optim.AdamW, "step")
    register_optimizer_step_post_hook(watch.lap)
    for name, run in {
        "Lightning": in_lightning,
        "Accelerate": in_accelerate,
        "TRL": in_trl,
    }.items():
        watch.shares.clear()
        with tempfile.TemporaryDirectory() as folder, silenced():
            run(texts, folder)
        row(name, "Our defaults", f"{statistics.median(watch.shares[1:]):+.2%} of a step")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="a JSON Lines file of questions and answers")
    parser.add_argument("--steps", type=int, default=5)
    args = parser.parse_args()
    for label, dtype in {"fp32": torch.float32, "bf16": torch.bfloat16}.items():
        compare(f"smollm2, {label}", "Layer statistics", layer_norms(dtype))
    with args.data.open(encoding="utf-8") as file:
        rows = map(json.loads, itertools.islice(file, BATCH_SIZE * (args.steps + 1)))
        shares_of_a_step([f"{row['question']}\n{row['answer']}" for row in rows])
