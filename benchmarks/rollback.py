"""Wreck the demo's weights once in mid-run, and compare the final loss with an unharmed run's.

python benchmarks/rollback.py
torchrun --standalone --nproc_per_node 2 benchmarks/rollback.py
"""

import os
import random
import shutil
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from verdicts import final_loss

from torchtune_gradnorm.records.history import History

from common import row, run_recipe, silenced

RANKS = int(os.environ.get("WORLD_SIZE", 1))


def trial(folder, seed, at, action):
    overrides = [f"output_dir={folder}", "dataset.size=1200", "dataset.corrupted=[]"]
    overrides += [f"seed={seed}", f"checkpointer.seed={seed}", f"batch_size={4 // RANKS}"]
    overrides += [f"log_{key}=False" for key in ("layer_norms", "optimizer_metrics", "noise_scale")]
    overrides += ["optimizer=verdicts.Harmed", f"optimizer.at={at}", f"on_divergence={action}"]
    with silenced():
        recipe = "full_finetune_distributed" if RANKS > 1 else "full_finetune_single_device"
        run_recipe(recipe, "gradnorm/demo", *overrides, "run_val_every_n_steps=null")
    return History.load(folder)


if __name__ == "__main__":
    torch.set_num_threads(1)
    root = [tempfile.mkdtemp() if os.environ.get("RANK", "0") == "0" else None]
    if RANKS > 1:
        dist.init_process_group("gloo")
        dist.broadcast_object_list(root)
    for seed in range(10, 20):
        at = random.Random(seed).randrange(100, 220)
        unharmed = trial(Path(root[0], f"{seed}"), seed, 0, "warn")
        run = trial(Path(root[0], f"{seed}_harmed"), seed, at, "rollback")
        rollbacks = sum(incident.kind == "rollback" for incident in run.incidents)
        change = final_loss(run) / final_loss(unharmed) - 1
        row(f"seed {seed}", f"wrecked at step {at}", f"{rollbacks} rollback", f"{change:+.1%}")
    if RANKS > 1:
        dist.barrier()
    shutil.rmtree(root[0], ignore_errors=True)
