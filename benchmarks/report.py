"""`gradnorm report` on 100,000 steps, with 2,000 series at every tenth."""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from torchtune_gradnorm.records.writer import RecordWriter

PREFIXES = ("l2_norm/grad", "abs_mean/grad", "abs_max/grad", "l2_norm/update", "update_ratio")
KEYS = [f"{p}/layers.{n // 10}.attn.part_{n % 10}.weight" for p in PREFIXES for n in range(400)]

with tempfile.TemporaryDirectory() as folder:
    writer, rng = RecordWriter(Path(folder), "run"), np.random.default_rng(0)
    writer.write("start", 0, {"clip_grad_norm": 1.0})
    for step in range(1, 100_001):
        metrics = {"loss": rng.lognormal(0, 0.1), "grad_norm": rng.lognormal(0, 0.3), "lr": 1e-4}
        if step % 10 == 0:
            metrics |= zip(KEYS, rng.lognormal(-5, 0.3, len(KEYS)).tolist(), strict=True)
        writer.write("metrics", step, metrics)

    started = time.perf_counter()
    command = [Path(sys.executable).with_name("gradnorm"), "report", folder]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    # Not common.row: a child's peak starts at this process's size, which torch would raise.
    print(
        f"| 100,000 steps, {writer.path.stat().st_size / 1e9:.1f} GB of records "
        f"| A report of {Path(folder, 'report.html').stat().st_size / 1e6:.1f} MB "
        f"| {time.perf_counter() - started:.0f} s, "
        f"{resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**10:.0f} MiB |  |"
    )
