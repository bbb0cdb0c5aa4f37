"""Demo runs over rates, warm-ups, seeds and planted faults, judged by us and by OLMo-core's rule.

python benchmarks/verdicts.py --seeds 10 11 12

A run's label comes from its outcome alone. With R the final validation loss of the same seed at the
demo's own settings, it is bad if it fails or ends above 5 R, and healthy if it ends under 1.5 R.
"""

import argparse
import contextlib
import itertools
import math
import random
import tempfile
from collections import Counter
from pathlib import Path

import torch
from guard import six_deviations

from torchtune_gradnorm.analysis.verdict import verdict_on
from torchtune_gradnorm.monitor.reduce.shards import local_shard
from torchtune_gradnorm.records.history import History

from common import run_recipe, silenced

STEPS, BATCH = 300, 4


class Harmed(torch.optim.AdamW):
    """Once, after step `at`, adds noise to all weights and multiplies them by `factor`."""

    def __init__(self, params, at, factor=1.0, **keywords):
        super().__init__(params, **keywords)
        self.steps_left, self.factor = at, factor

    @torch.no_grad()
    def step(self):
        super().step()
        self.steps_left -= 1
        for weight in self.param_groups[0]["params"] if self.steps_left == 0 else ():
            shard = local_shard(weight)
            shard.add_(torch.randn_like(shard), alpha=0.2).mul_(self.factor)


def trial(seed, *overrides, corrupted=()):
    with tempfile.TemporaryDirectory() as folder, silenced():
        common = [
            f"output_dir={folder}",
            f"dataset.size={STEPS * BATCH}",
            f"dataset.seed={seed + 10}",
        ]
        common += [
            f"dataset.corrupted={list(corrupted)}",
            f"checkpointer.seed={seed}",
            "shuffle=False",
        ]
        common += [
            f"log_{key}=False" for key in ("layer_norms", "optimizer_metrics", "noise_scale")
        ]
        with contextlib.suppress(SystemExit):
            run_recipe(
                "full_finetune_single_device",
                "gradnorm/demo",
                *common,
                "run_val_every_n_steps=100",
                *overrides,
            )
        return History.load(Path(folder))


def cases(seed):
    """The first is the reference."""
    yield "sound", [], ()
    for rate, warm_up in itertools.product((3e-3, 1e-2, 3e-2, 0.1, 1, 100), (0, 50)):
        yield "rates", [f"optimizer.lr={rate}", f"lr_scheduler.num_warmup_steps={warm_up}"], ()
    yield "rates", ["optimizer.lr=3", "clip_grad_norm=null"], ()
    yield "sound", ["dtype=bf16"], ()
    yield "sound", ["batch_size=1", "optimizer.lr=2e-3"], ()
    rng = random.Random(seed)
    for action in ("skip", "warn"):
        yield (
            "corrupted samples",
            [f"on_grad_spike={action}"],
            rng.sample(range(60 * BATCH, STEPS * BATCH), 6),
        )
    for at, factor in ((rng.randrange(150, 250), 1), (rng.randrange(50, 250), 1e20)):
        yield (
            "wrecked weights",
            ["optimizer=verdicts.Harmed", f"optimizer.at={at}", f"optimizer.factor={factor}"],
            (),
        )
    yield "no learning", ["optimizer.lr=1e-8"], ()
    yield "no learning", ["optimizer.lr=1e-6", "dtype=bf16"], ()


def final_loss(run):
    losses = run.series("val_loss").values
    return (
        losses[-1]
        if len(losses) and run.state == "finished" and losses[-1] == losses[-1]
        else math.inf
    )


def is_flagged_by_olmo(run):
    """Its SkipStepOptimizer skips a step whose loss or norm is 6 deviations above the mean."""
    return any(six_deviations(run.series(key).values) for key in ("loss", "grad_norm"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, nargs="+", default=[10, 11, 12])
    parser.add_argument("--verbose", action="store_true", help="print each run")
    args, counts = parser.parse_args(), Counter()
    torch.set_num_threads(1)
    for seed in args.seeds:
        reference = None
        for kind, overrides, corrupted in cases(seed):
            run = trial(seed, *overrides, corrupted=corrupted)
            reference, verdict = reference or final_loss(run), verdict_on(run)
            ratio = final_loss(run) / reference
            label = "bad" if ratio > 5 else "healthy" if ratio < 1.5 else "in between"
            blamed = [incident.culprit["index"] for incident in run.incidents if incident.culprit]
            counts.update(
                {
                    label: 1,
                    (label, "ours"): verdict.is_trouble,
                    (label, "olmo"): is_flagged_by_olmo(run),
                }
            )
            counts.update(
                clean_blamed=len(set(blamed) - set(corrupted)),
                named=len(set(blamed) & set(corrupted)),
            )
            counts["planted"] += len(corrupted) * (run.settings["on_grad_spike"] == "skip")
            counts["wrong cause"] += kind != "rates" and "too high" in (verdict.cause or "")
            if args.verbose:
                print(
                    seed, label, f"{ratio:.2f}", *overrides, blamed, verdict.describe(), flush=True
                )
    print("| Outcome | Runs | Flagged by the verdict | by OLMo-core's rule |\n|---|---|---|---|")
    for label in ("bad", "in between", "healthy"):
        print(f"| {label} | {counts[label]} | {counts[label, 'ours']} | {counts[label, 'olmo']} |")
    print(f"\nCorrupted samples named: {counts['named']} of {counts['planted']}.")
    print(f"Clean samples blamed: {counts['clean_blamed']}.")
    print(f"Runs with another fault whose rate was called too high: {counts['wrong cause']}.")
