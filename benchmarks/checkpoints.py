"""The pause for a resumable save of SmolLM2, and the memory to resume from it, beside stock's.

python benchmarks/checkpoints.py gsm8k.jsonl
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch.distributed as dist
from whole_step import config_for, work


def note(folder, name, value):
    with Path(folder, name).open("a") as file:
        print(value, file=file)


def worker(config, *overrides):
    """Notes how long each save holds training up, and the peak memory before the first step."""
    from torchtune.modules import TransformerDecoder
    from torchtune.training.checkpointing._checkpoint_client import CheckpointClient

    from torchtune_gradnorm.training.checkpoint.saver import Saver

    folder = Path(config).parent

    def timed(save):
        def timed_save(self, *args, **keywords):
            getattr(self, "wait", lambda: None)()  # Real saves are minutes apart, not one step.
            dist.barrier()
            started = time.perf_counter()
            save(self, *args, **keywords)
            note(folder, f"pause_{dist.get_rank()}", time.perf_counter() - started)

        return timed_save

    def at_first_forward(*_args, **_keywords):
        note(folder, "memory", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20)
        dist.barrier()
        os._exit(0)

    Saver.save, CheckpointClient.save_checkpoint = map(
        timed, (Saver.save, CheckpointClient.save_checkpoint)
    )
    if "resume_from_checkpoint=True" in overrides:
        TransformerDecoder.forward = at_first_forward
    work("full_finetune_distributed", config, *overrides)


def launch(config, ranks, *overrides, stock):
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        f"--nproc_per_node={ranks}",
    ]
    command += [
        __file__,
        "--worker",
        config,
        f"batch_size={4 // ranks}",
        "tokenizer.max_seq_len=128",
        *overrides,
    ]
    environment = os.environ | {"TORCHTUNE_GRADNORM": str(int(not stock))}
    done = subprocess.run(
        command, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    if done.returncode:
        sys.exit(done.stdout)


def measure(args, *overrides, stock=False, resumes_on=()):
    """The median pause on 2 ranks in seconds, and the largest rank's GiB for each resume."""
    with tempfile.TemporaryDirectory() as folder:
        config = config_for("full_finetune_distributed", args, folder)
        overrides = [*overrides, "max_steps_per_epoch=1", f"epochs={args.saves + 1}"]
        launch(config, 2, *overrides, stock=stock)
        pauses = [np.loadtxt(f"{folder}/pause_{rank}", ndmin=1)[: args.saves] for rank in range(2)]
        if stock:
            shard = f"epoch_{args.saves - 1}/model-00001-of-00001.safetensors"
            overrides.append(f"checkpointer.checkpoint_files=[{shard}]")
        peaks = []
        for ranks in resumes_on:
            launch(config, ranks, *overrides, "resume_from_checkpoint=True", stock=stock)
            peaks.append(np.loadtxt(f"{folder}/memory", ndmin=1)[-ranks:].max())
        return np.median(np.max(pauses, axis=0)), peaks


if __name__ == "__main__":
    if sys.argv[1:2] == ["--worker"]:
        sys.exit(worker(*sys.argv[2:]))
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="a JSON Lines file of questions and answers")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="fp32")
    parser.add_argument("--saves", type=int, default=3)
    parser.set_defaults(steps=0, batch_size=4)
    args, counts = parser.parse_args(), (1, 2, 4)
    ours, our_peaks = measure(args, resumes_on=counts)
    stock, stock_peaks = measure(args, stock=True, resumes_on=counts)
    background, _ = measure(args, "enable_async_checkpointing=True")
    print("| | Ours | Stock | Ratio |\n|---|---|---|---|")
    rows = [
        ("Pause for a save", ours, stock, "s"),
        ("The same in the background", background, stock, "s"),
    ]
    for ranks, own, theirs in zip(counts, our_peaks, stock_peaks, strict=True):
        rows.append((f"A rank's peak memory to resume on {ranks}", own, theirs, "GiB"))
    for name, own, theirs, unit in rows:
        print(f"| {name} | {own:.2f} {unit} | {theirs:.2f} {unit} | {theirs / own:.1f}x |")
