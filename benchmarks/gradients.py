"""From the end of backward to the start of the optimizer step, beside the peers.

It needs torch alone. torchtune and Composer join in if they are installed.

    python benchmarks/gradients.py --device cuda --shapes smollm2 llama-1b --dtypes bf16
    python benchmarks/gradients.py --ranks 2 --works norm layers
"""

import argparse
import functools
import gc
import importlib.util
import itertools
import logging
import math
import os
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

sys.path.append(str(Path(__file__).parent.parent))  # So that it runs with nothing installed.

from torchtune_gradnorm import GradMonitor, clip_grad_norm_

from common import compare, medians


def llama(vocabulary, width, kv_width, hidden, layers):
    attention = [(width, width), (kv_width, width), (kv_width, width), (width, width)]
    layer = [*attention, (hidden, width), (hidden, width), (width, hidden), (width,), (width,)]
    return [(vocabulary, width), *layer * layers, (width,)]


SHAPES = {
    "smollm2": llama(49152, 576, 192, 1536, 30),
    "llama-1b": llama(128256, 2048, 512, 8192, 16),
    "lora": [(8, 2048), (2048, 8)] * 224,
    "embedding": [(128256, 2048)],
    "700-tiny": [(16, 16)] * 700,
    "10000-tiny": [(16, 16)] * 10_000,
}
DTYPES = {
    "fp32": [torch.float32],
    "bf16": [torch.bfloat16],
    "mixed": [torch.bfloat16, torch.float32],
}
HAS_TORCHTUNE, HAS_COMPOSER = map(importlib.util.find_spec, ("torchtune", "composer"))

# Warnings about these made-up weights would land in the middle of the table.
logging.getLogger("torchtune_gradnorm").setLevel(logging.ERROR)


class Idle(torch.optim.Optimizer):
    """Takes no step, so that only what comes before it is timed."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.step = lambda: None


def build(shapes, dtypes, device, mesh=None):
    model = nn.Module()
    model.layers = nn.ModuleList(nn.Module() for _ in shapes)
    for number, (layer, shape) in enumerate(zip(model.layers, shapes, strict=True)):
        noise = torch.randn(shape[-1], device=device).mul(0.02).to(dtypes[number % len(dtypes)])
        layer.weight = nn.Parameter(noise.expand(shape).clone())
    if mesh:
        fully_shard(model, mesh=mesh)
    for parameter in model.parameters():
        parameter.grad = parameter.detach() * 0.05
    return model


def stages(model, optimizer, limit):
    """Each way to get from summed gradients to a finished step. `limit` gives the next limit."""
    monitor = GradMonitor(model, optimizer, clip_grad_norm=1, on_grad_spike="warn")

    def ours():
        monitor.options.clip_grad_norm = limit()
        monitor.step()

    def torchs():
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), limit())
        optimizer.step()
        return float(norm.full_tensor() if hasattr(norm, "full_tensor") else norm)

    contenders = {"ours": ours, "torch": torchs}
    if HAS_TORCHTUNE:
        from torchtune.training import scale_grads

        one = torch.ones((), device=next(model.parameters()).device)
        contenders["stock"] = lambda: (scale_grads(model, one), torchs())
    return contenders


def norm(model, time):
    contenders = stages(model, Idle(model.parameters()), lambda: 1e9)
    if not dist.is_initialized():
        # The fastest read that torch has: one sum over one buffer of as many bytes.
        size, device = sum(p.nbytes for p in model.parameters()), next(model.parameters()).device
        contenders["one read"] = torch.ones(size // 4, device=device).sum
    return "Norm, under the limit", time(contenders)


def function(model, time):
    ours, torchs = (
        functools.partial(clip, list(model.parameters()), 1e9)
        for clip in (clip_grad_norm_, torch.nn.utils.clip_grad_norm_)
    )
    return "`clip_grad_norm_`", time({"ours": ours, "torch": torchs})


def clipping(model, time):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    limit = [float(clip_grad_norm_(model.parameters(), float("inf")))]

    def just_below_the_norm():
        limit[0] *= 0.95
        return limit[0]

    times = time(stages(model, optimizer, just_below_the_norm) | {"bare": optimizer.step})
    bare = times.pop("bare")
    return "Norm and clip", {name: taken - bare for name, taken in times.items()}


def layers(model, time):
    monitor = GradMonitor(model, Idle(model.parameters()), log_layer_norms=True)

    def loop():
        for parameter in model.parameters():
            gradient = parameter.grad.full_tensor() if dist.is_initialized() else parameter.grad
            gradient.norm().item(), gradient.abs().mean().item(), gradient.abs().max().item()

    peer = "gathering" if dist.is_initialized() else "a loop"
    return "Layer statistics", time({"ours": monitor.step, peer: loop}, share=1 / 3)


def updates(model, time):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    optimizer.step()
    monitor = GradMonitor(model, optimizer, log_layer_norms=True, log_optimizer_metrics=True)
    contenders = {"ours": monitor.step, "AdamW's step": optimizer.step}
    optimizer.step = lambda: None  # Its state stays that of the last step.
    if HAS_COMPOSER:
        from composer.callbacks import OptimizerMonitor
        from composer.optim import DecoupledAdamW

        theirs = DecoupledAdamW(model.parameters(), lr=1e-5)
        theirs.state = optimizer.state
        state = SimpleNamespace(model=model, optimizers=[theirs], fsdp_enabled=False)
        state.timestamp = SimpleNamespace(batch=SimpleNamespace(value=0))
        logger = SimpleNamespace(log_metrics=lambda metrics: None)
        contenders["Composer"] = lambda: OptimizerMonitor().batch_end(state, logger)
    return "Layer and optimizer metrics", time(contenders, share=1 / 3)


WORKS = {work.__name__: work for work in (norm, function, clipping, layers, updates)}


def measure(args, device, mesh=None):
    def time(contenders, share=1):
        wait = dist.barrier if mesh else lambda: None
        return medians(contenders, math.ceil(args.rounds * share), wait=wait)

    where = f", {args.ranks} ranks" if mesh else ", 1 thread" if args.threads == 1 else ""
    for name, dtype, work in itertools.product(args.shapes, args.dtypes, args.works):
        model = build(SHAPES[name], DTYPES[dtype], device, mesh)
        compare(f"{name}, {dtype}{where}", *WORKS[work](model, time))
        del model
        gc.collect()


def on_ranks(rank, args, store):
    os.environ["LOCAL_RANK"] = str(rank)
    torch.set_num_threads(max(args.threads // args.ranks, 1))
    device = torch.device(args.device, rank) if args.device != "cpu" else torch.device("cpu")
    torch.get_device_module(device).set_device(device)
    backend = dist.Backend.default_device_backend_map[device.type]
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=args.ranks)
    measure(args, device, init_device_mesh(device.type, (args.ranks,)))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["smollm2"])
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=["fp32", "bf16"])
    parser.add_argument("--works", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--ranks", type=int, help="shard with FSDP2 over so many")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=21)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    if args.ranks:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(on_ranks, (args, f"{folder}/store"), nprocs=args.ranks)
    else:
        measure(args, args.device)
