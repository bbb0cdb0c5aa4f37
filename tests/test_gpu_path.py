"""What can be checked of the GPU's path without one: devices, counts, values and compilation."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from fake_gpu import DEVICE, FakeGpu
from torch import nn
from torch.optim import SGD, AdamW
from torchtune.data import padded_collate_sft
from torchtune.models.llama2 import llama2
from torchtune.modules.loss import CEWithChunkedOutputLoss

from torchtune_gradnorm import GradMonitor, Mean, clip_grad_norm_
from torchtune_gradnorm.monitor.sample_losses import SampleLosses
from torchtune_gradnorm.training import Batch, TokenLoss, predict
from torchtune_gradnorm.training.models.unpadded import allow_unpadded
from torchtune_gradnorm.training.sample_losses import collecting

import parts
from runs import SHAPE, assert_agree

needs_cuda_build = pytest.mark.skipif(
    not torch.backends.cuda.is_built() or torch.cuda.is_available(),
    reason="needs torch's CUDA build, on a machine with no GPU",
)
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
OFF = SimpleNamespace(compile=False, custom_sharded_layers=None)
STATS = {"log_layer_norms": True, "log_optimizer_metrics": True, "log_noise_scale": True}


def _step(device, gpu=None, *, tensors=4, size=1.0, dtype=torch.float32, kind=AdamW, **options):
    """The second step's metrics. The autograd engine needs a real GPU, so we call its hooks."""
    torch.manual_seed(0)
    model = nn.ParameterList(torch.randn(8, 16).to(device, dtype) for _ in range(tensors))
    monitor = GradMonitor(model, kind(model.parameters(), fused=kind is AdamW), **options)
    for _ in range(2):
        model.zero_grad()
        gradients = (size * torch.randn(2, tensors, 8, 16)).to(device, dtype)
        for weight, total in zip(model, gradients.sum(0), strict=True):
            weight.grad = total
        loss = gradients.abs().sum()
        if gpu:
            gpu.clear()
        for of_micro_batch in gradients:
            monitor.add_micro_batch(3)
            for weight, gradient in zip(model, of_micro_batch, strict=True):
                for hook in (weight._backward_hooks or {}).values():
                    hook(gradient)
        metrics = monitor.step({"loss": Mean(loss, 6), "lr": 0.1})
    return metrics


@needs_cuda_build
@pytest.mark.parametrize(
    ("options", "reads"),
    [
        ({}, 1),
        ({"clip_grad_norm": 0.1, "log_layer_norms": True, "log_noise_scale": True}, 1),
        ({"clip_grad_norm": 0.1, "kind": SGD} | STATS, 2),
        ({"dtype": torch.bfloat16} | STATS, 2),
        ({"dtype": torch.bfloat16, "update_rounding": "stochastic", "clip_grad_norm": 0.1}, 1),
    ],
)
def test_no_step_mixes_devices_and_the_host_waits_once_for_each_reduction(options, reads):
    with torch.compiler.set_stance("force_eager"), FakeGpu() as gpu:
        metrics = _step(DEVICE, gpu, **options)
    assert gpu.reads == reads
    assert_agree([metrics], [_step("cpu", **options)])


@needs_cuda_build
@pytest.mark.parametrize(("options", "most"), [({}, 25), ({"log_layer_norms": True}, 40)])
def test_the_launches_do_not_grow_with_the_tensors(options, most):
    counts = []
    for tensors in (4, 146):
        with FakeGpu() as gpu:
            _step(DEVICE, gpu, tensors=tensors, clip_grad_norm=0.1, **options)
        counts.append(gpu.launches.total())
    assert counts[0] == counts[1] <= most


@needs_cuda_build
@pytest.mark.parametrize("size", [1.0, 1e25, 1e-21])
def test_the_norm_pays_for_float64_only_outside_the_range_of_float32(size):
    with FakeGpu() as gpu:
        norm = _step(DEVICE, gpu, size=size, clip_grad_norm=1.0)["grad_norm"]
    assert gpu.norm_dtypes == [torch.float32] + [torch.float64] * (size != 1)
    assert norm == pytest.approx(size * _step("cpu")["grad_norm"], rel=1e-6, abs=0)


@needs_cuda_build
def test_clip_grad_norm_takes_gradients_on_both_devices():
    with FakeGpu():
        weights = [nn.Parameter(torch.zeros(8, device=device)) for device in (DEVICE, "cpu")]
        for weight in weights:
            weight.grad = torch.ones_like(weight)
        assert clip_grad_norm_(weights, 1.0).item() == 4
        assert [weight.grad.sum().item() for weight in weights] == [2, 2]


@needs_cuda_build
def test_a_recipes_forward_pass_and_the_samples_losses_never_wait(tmp_path):
    samples, results = parts.samples(4, system=[5, 6, 7]), []
    loss = TokenLoss(MagicMock(**{"build.return_value": CEWithChunkedOutputLoss()}, settings=OFF))
    for device in (DEVICE, torch.device("cpu")):
        with FakeGpu() as gpu, torch.no_grad():
            torch.manual_seed(0)
            with device:
                allow_unpadded(model := llama2(**SHAPE))
            collated, collector = padded_collate_sft(samples), SampleLosses(tmp_path, 0, 1)
            batch = Batch.from_collated(collated, -100, device, pairs=False, row_ids=range(4))
            gpu.clear()
            with collecting(collector, batch):
                total = loss(batch, *predict(model, batch, loss)).total
            assert (gpu.reads, total.device, batch.shared) == (0, device, 3)
            results.append(total.item())
            assert collector._micro_batches[0].losses.sum() == pytest.approx(results[-1])
    assert results[0] == pytest.approx(results[1])


@needs_triton
def test_the_triton_kernels_are_right_in_the_interpreter():
    """In a process of its own, as Triton chooses its interpreter when it is imported."""
    command = [sys.executable, "triton_checks.py"]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    subprocess.run(command, cwd=Path(__file__).parent, env=environment, check=True)


@needs_triton
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    ("package", "arguments"),
    [
        ("reduce", {"detail": "constexpr", "out": "*fp64"}),
        ("updates", {"factors": "*fp32", "out": "*fp64"}),
        ("rounding", {"steps": "*i64", "factors": "*fp32"}),
    ],
)
def test_each_triton_kernel_compiles_to_loads_of_16_bytes(package, arguments, capability):
    import triton
    from triton.backends.compiler import GPUTarget

    kernel = importlib.import_module(f"torchtune_gradnorm.monitor.{package}.triton_kernel").kernel
    constants = {name: True for name, kind in arguments.items() if kind == "constexpr"}
    signature = {"table": "*i64", "rows": "i32"} | arguments
    source = triton.compiler.ASTSource(kernel, signature, constants)
    compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32))
    assert f".target sm_{capability}" in compiled.asm["ptx"]
    assert "ld.global.v4" in compiled.asm["ptx"]
