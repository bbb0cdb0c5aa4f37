"""Timing that survives a drifting machine: the contenders take turns, and medians are compared."""

import contextlib
import io
import statistics
import sys
import time

import torch
import torch.distributed as dist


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


def row(input_, work, ours, beside=""):
    """A line of the table in docs/benchmarks.md, from the first rank."""
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(f"| {input_} | {work} | {ours} | {beside} |", flush=True)


def compare(input_, work, times):
    """A row from milliseconds, of which `times["ours"]` are ours. Above 1, we are faster."""
    ours = times["ours"]
    ratios = [f"{taken / ours:.3g}x {peer}" for peer, taken in times.items() if peer != "ours"]
    row(input_, work, f"{ours:.3g} ms" if ours < 1000 else f"{ours:.0f} ms", ", ".join(ratios))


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
