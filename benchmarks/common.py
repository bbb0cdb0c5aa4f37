"""Timing that survives a drifting machine: the contenders take turns, and medians are compared."""

import contextlib
import io
import statistics
import sys
import time
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F


def medians(contenders, rounds, prepare=lambda: None, wait=lambda: None):
    """Milliseconds for each function. `prepare` runs untimed before each call."""
    times = {name: [] for name in contenders}
    for round_ in range(rounds + 1):
        names = list(contenders)
        for name in names[round_ % len(names) :] + names[: round_ % len(names)]:
            prepare()
            wait()
            started = time.perf_counter()
            contenders[name]()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            times[name].append((time.perf_counter() - started) * 1000)
    return {name: statistics.median(taken[1:]) for name, taken in times.items()}


def row(*cells):
    """A line of a Markdown table, from the first rank."""
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


def compare(input_, work, times):
    """A row from milliseconds, with a cell for each peer. Above 1x, `times["ours"]` is shorter."""

    def shown(taken):
        return f"{taken:.3g} ms" if taken < 1000 else f"{taken:.0f} ms"

    ours = times["ours"]
    peers = [f"{name}: {shown(t)}, {t / ours:.2f}x" for name, t in times.items() if name != "ours"]
    row(input_, work, shown(ours), *peers)


@contextlib.contextmanager
def bf16_products_in_fp32():
    """For a CPU without bf16 instructions, whose bf16 matrix products are three times as slow.

    Matrix products keep their values: both ways add in float32, and round the result once.
    Attention loses one rounding, that of its probabilities.
    """

    def product(left, right):
        wide = torch.promote_types(left.dtype, torch.float32)
        out = left.new_empty(0, dtype=wide)
        return torch.mm(left.to(wide), right.to(wide), out=out).to(left.dtype)

    def attention(query, key, value, *rest, kernel=F.scaled_dot_product_attention, **keywords):
        return kernel(query.float(), key.float(), value.float(), *rest, **keywords).to(query.dtype)

    patched = mock.patch.object(F, "scaled_dot_product_attention", attention)
    with torch.library._scoped_library("aten", "IMPL") as library, patched:
        library.impl("mm", product, "CPU")
        yield


def run_recipe(name, config, *overrides):
    """`tune run`, in this process."""
    from torchtune._cli.tune import main

    sys.argv = ["tune", "run", name, "--config", str(config), *map(str, overrides)]
    try:
        main()
    except SystemExit as exit_:
        if exit_.code:
            raise


@contextlib.contextmanager
def silenced():
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        yield


def smollm2():
    from huggingface_hub import snapshot_download

    name, files = "HuggingFaceTB/SmolLM2-135M-Instruct", ["*.json", "model.safetensors"]
    return snapshot_download(name, allow_patterns=files, ignore_patterns=["*/*"])
