"""The norm, clipping and all monitoring on two pipeline stages. It needs torch alone.

python benchmarks/pipeline.py
"""

import argparse
import functools
import gc
import statistics
import tempfile
import time

import torch
import torch.distributed as dist
from gradients import DTYPES, SHAPES, build
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from torchtune_gradnorm import GradMonitor, Mean, clip_grad_norm_
from torchtune_gradnorm.monitor.micro_batch_hooks import MicroBatchNormHooks

from common import compare, medians, row

MICRO_BATCHES, LENGTH, VOCABULARY, WIDTH = 4, 256, 49152, 576


def usual_way(parameters, limit):
    """torch's norm on each stage, an all-reduce, then a scaling."""
    squares = torch.nn.utils.get_total_norm([p.grad for p in parameters]) ** 2
    dist.all_reduce(squares)
    torch.nn.utils.clip_grads_with_norm_(parameters, limit, norm := squares.sqrt())
    return float(norm)


def norms(dtype, rounds):
    shapes = SHAPES["smollm2"]
    cut = 1 + 9 * 11  # The embedding and 11 layers are half of the elements.
    model = build(shapes[cut:] if dist.get_rank() else shapes[:cut], DTYPES[dtype], "cpu")
    parameters, title = list(model.parameters()), f"smollm2, {dtype}, 2 stages"
    ours = functools.partial(clip_grad_norm_, parameters, pipeline_group=dist.group.WORLD)
    theirs = functools.partial(usual_way, parameters)
    timed = functools.partial(medians, rounds=rounds, wait=dist.barrier)
    limit = float(ours(1e9))

    def below_the_norm():
        nonlocal limit
        limit *= 0.95
        return limit

    for work, next_limit in {"under": lambda: 1e9, "over": below_the_norm}.items():
        contenders = {
            name: lambda clip=clip, next_limit=next_limit: clip(next_limit())
            for name, clip in {"ours": ours, "the usual way": theirs}.items()
        }
        compare(title, f"`clip_grad_norm_`, {work} the limit", timed(contenders))

    optimizer = torch.optim.AdamW(parameters, lr=1e-5, fused=True)
    monitor = GradMonitor(model, optimizer, pipeline_group=dist.group.WORLD, on_divergence="ignore")

    def monitored():
        monitor.options.clip_grad_norm = below_the_norm()
        monitor.step()

    usual = {"the usual way": lambda: (theirs(below_the_norm()), optimizer.step())}
    times = timed({"ours": monitored, "bare": optimizer.step} | usual)
    bare = times.pop("bare")
    compare(title, "Norm and clip", {name: taken - bare for name, taken in times.items()})


def whole_step(steps):
    """The time inside the monitor and its hooks on the slower stage, beside the rest of a step."""
    is_last, spent = dist.get_rank() == 1, {}

    def clocked(name, function):
        def timed(*arguments):
            started = time.perf_counter()
            result = function(*arguments)
            spent[name] = spent.get(name, 0) + time.perf_counter() - started
            return result

        return timed

    blocks = [
        nn.TransformerEncoderLayer(WIDTH, 9, 1920, 0.0, batch_first=True, norm_first=True)
        for _ in range(11 if is_last else 19)
    ]
    model = nn.Sequential(
        *(
            [*blocks, nn.Linear(WIDTH, VOCABULARY)]
            if is_last
            else [nn.Embedding(VOCABULARY, WIDTH), *blocks]
        )
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    optimizer.step = clocked("optimizer", optimizer.step)
    MicroBatchNormHooks._read = clocked("ours", MicroBatchNormHooks._read)
    options = {"log_layer_norms": True, "log_optimizer_metrics": True, "log_noise_scale": True}
    monitor = GradMonitor(
        model, optimizer, pipeline_group=dist.group.WORLD, clip_grad_norm=0.1, **options
    )
    schedule = Schedule1F1B(
        PipelineStage(model, dist.get_rank(), 2, torch.device("cpu")),
        MICRO_BATCHES,
        lambda logits, labels: nn.functional.cross_entropy(logits[0], labels[0]),
    )

    def finish(losses):
        for _ in losses:
            monitor.add_micro_batch(LENGTH, 1)
        monitor.step({"loss": Mean.of(torch.stack(losses))} if losses else None)

    shares, seconds = [], []
    for _ in range(steps + 1):
        tokens, losses = torch.randint(VOCABULARY, (MICRO_BATCHES, LENGTH)), []
        spent.clear()
        started = time.perf_counter()
        schedule.step(target=tokens, losses=losses) if is_last else schedule.step(tokens)
        dist.barrier()  # Waiting for the slower stage is the step's time, not ours.
        clocked("ours", finish)(losses)
        optimizer.zero_grad()
        dist.all_reduce(ours := torch.tensor(spent["ours"] - spent["optimizer"]), dist.ReduceOp.MAX)
        seconds.append(time.perf_counter() - started - float(ours))
        shares.append(float(ours) / seconds[-1])
    share, step = statistics.median(shares[1:]), statistics.median(seconds[1:])
    row("1F1B, fp32, 2 stages", "All flags on", f"{share:+.1%} of a step of {step:.1f} s")


def on_ranks(rank, args, store):
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    for dtype in ("fp32", "bf16") if args.rounds else ():
        norms(dtype, args.rounds)
        gc.collect()
    if args.steps:
        whole_step(args.steps)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=15, help="of the norms; 0 leaves them out")
    parser.add_argument("--steps", type=int, default=4, help="whole ones; 0 leaves them out")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(on_ranks, (parser.parse_args(), f"{folder}/store"), nprocs=2)
