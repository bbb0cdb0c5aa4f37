"""The spike guard on the demo task with planted samples, beside mean + 6 deviations.

python benchmarks/guard.py
python benchmarks/guard.py --clean OUTPUT_DIR   # false alarms of both rules on a finished run
"""

import argparse
import random
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import torch

from torchtune_gradnorm.records.history import History

from common import run_recipe, silenced

STEPS, BATCH, PLANTED = 1000, 8, 10


def six_deviations(norms, window=128):
    """The steps that exceed the mean plus six deviations of the norms before them."""
    earlier = (norms[max(row - window, 0) : row] for row in range(16, len(norms)))
    return {
        row + 1
        for row, before in enumerate(earlier, start=16)
        if norms[row] > before.mean() + 6 * before.std(ddof=1)
    }


def trial(seed, action, count):
    size = STEPS * BATCH
    planted = random.Random(seed).sample(range(50 * BATCH, size), count)
    with tempfile.TemporaryDirectory() as folder, silenced():
        overrides = [f"output_dir={folder}", f"dataset.size={size}", f"dataset.seed={seed + 10}"]
        overrides += [f"dataset.corrupted={planted}", f"batch_size={BATCH}", "shuffle=False"]
        overrides += [
            f"on_grad_spike={action}",
            "clip_grad_norm=null",
            "grad_stats_every_n_steps=9999",
        ]
        overrides += [f"checkpointer.seed={seed}", f"run_val_every_n_steps={STEPS}"]
        run_recipe("full_finetune_single_device", "gradnorm/demo", *overrides)
        run = History.load(Path(folder))

    norms, bad = run.series("grad_norm").values, {index // BATCH + 1 for index in planted}
    tenfold = {s for s in bad if norms[s - 1] >= 10 * np.median(norms[s - 25 : s - 1])}
    counts = Counter(tenfold=len(tenfold), clean=STEPS - len(bad))
    for rule, alarms in {
        "ours": {i.step for i in run.incidents},
        "six": six_deviations(norms),
    }.items():
        counts[f"{rule} caught"], counts[f"{rule} false"] = len(alarms & tenfold), len(alarms - bad)
    for incident in run.incidents:
        if incident.step in bad and incident.replay:
            counts["replayed"] += 1
            counts["named"] += (incident.culprit or {}).get("index") in planted
    return counts, run.series("val_loss").values[-1]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--clean", type=Path)
    args = parser.parse_args()
    if args.clean:
        run = History.load(args.clean)
        norms = run.series("grad_norm").values
        print(
            f"{len(norms)} steps: {len(run.incidents)} alarms, {len(six_deviations(norms))} by 6 sd"
        )
        raise SystemExit
    torch.set_num_threads(1)
    print(
        "| Action | Tenfold spikes | Caught | by 6 sd | Clean steps | False alarms | by 6 sd ",
        end="",
    )
    print("| Sample named | Final validation loss |\n|---|---|---|---|---|---|---|---|---|")
    for action, count in [("warn", 0), ("warn", PLANTED), ("clip", PLANTED), ("skip", PLANTED)]:
        counts, losses = zip(
            *(trial(seed, action, count) for seed in range(args.seeds)), strict=True
        )
        total = sum(counts, Counter())
        keys = ("tenfold", "ours caught", "six caught", "clean", "ours false", "six false")
        cells = [action if count else "warn, nothing planted", *(str(total[key]) for key in keys)]
        cells.append(f"{total['named']} of {total['replayed']}" if total["replayed"] else "")
        print(f"| {' | '.join(cells)} | {np.mean(losses):.4f} ± {np.std(losses):.4f} |", flush=True)
