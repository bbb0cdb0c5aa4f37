"""Checks of the Triton kernels, for a GPU or, run as a script, for Triton's interpreter."""

import importlib
import math
from unittest import mock

import pytest
import torch
from test_monitor import Launches
from torch import nn
from torch.optim import AdamW

from torchtune_gradnorm import GradMonitor
from torchtune_gradnorm.monitor.reduce import kernels, triton_kernel
from torchtune_gradnorm.monitor.rounding import step as rounding_step
from torchtune_gradnorm.monitor.updates import sums as update_sums

import oracle

SHAPES = [(33_000,), (3, 5), (7,), (1, 1), (64, 8)]


def _served_by(module, name):
    """Makes `module` take the kernel of that name, or torch's operations for None."""

    def kernel_for(package, device):
        return name and importlib.import_module(f"{package}.{name}")

    return mock.patch.object(module, "kernel_for", kernel_for)


def norms_equal_float64s(device):
    tensors = [
        (torch.randn(length + skipped) * size).to(device, dtype)[skipped:]
        for dtype in (torch.float32, torch.bfloat16)
        for length, skipped, size in [
            *[(70_000, 0, 1), (40_001, 0, 1), (0, 0, 1), (4096, 1, 1), (1, 0, 1), (64, 0, 0)],
            *[(64, 0, 1e-30), (64, 0, 1e30), (64, 0, math.inf), (64, 0, 1), (0, 0, 1)],
        ]
    ]
    tensors[9][5] = tensors[-2][5] = math.nan
    sizes = [tensor.element_size() for tensor in tensors]
    wide = [torch.cat([t.cpu().double().abs(), torch.zeros(1)]) for t in tensors]
    exact = torch.tensor([[t.square().sum(), t.sum(), t.max()] for t in wide])
    for detail in (False, True):
        found = triton_kernel.sums(kernels.as_columns(sizes, tensors), device, detail=detail)
        wanted = exact[:, : 3 if detail else 1]
        torch.testing.assert_close(found.cpu(), wanted, rtol=1e-6, atol=0, equal_nan=True)


def optimizer_metrics_equal_torchs(device):
    dtypes = [torch.bfloat16, torch.float32] * 2 + [torch.float32]
    results = []
    for name in ("triton_kernel", None):
        torch.manual_seed(0)
        model = nn.ParameterList(map(lambda s, d: torch.randn(s).to(device, d), SHAPES, dtypes))
        optimizer = AdamW(model.parameters(), 2e-3, weight_decay=0.1, fused=True)
        for weight, size in zip(model, [1, 1, 1e-20, 1e18, 0], strict=True):
            weight.grad = torch.randn_like(weight) * size
        before = model[1].detach().double()
        with _served_by(update_sums, name):
            results.append(GradMonitor(model, optimizer, log_optimizer_metrics=True).step())
    assert results[0]["l2_norm/update/1"] == pytest.approx(oracle.norm(model[1] - before), rel=1e-4)
    assert results[0] == pytest.approx(results[1], rel=1e-6, abs=0)
    assert 0.1 < results[0]["update_lost_fraction"] < 0.9


def optimizer_metrics_take_few_launches(device):
    model = nn.ParameterList(torch.ones(8, device=device) for _ in range(146))  # As Llama-3.2-1B.
    monitor = GradMonitor(model, AdamW(model.parameters(), fused=True), log_optimizer_metrics=True)
    sum(weight.sum() for weight in model).backward()
    monitor.step()
    kernel = "torchtune_gradnorm.monitor.updates.triton_kernel.launch_and_add"
    sums = torch.ones(146, 4, dtype=torch.float64, device=device)
    with (
        _served_by(update_sums, "triton_kernel"),
        mock.patch(kernel, return_value=sums) as launched,
        Launches() as counted,
    ):
        monitor.step()
    assert launched.call_count == 1
    assert counted.count < 100


def rounding_equals_torchs(device):
    results = []
    for name in ("triton_kernel", None):
        torch.manual_seed(0)
        model = nn.ParameterList(torch.randn(shape).to(device, torch.bfloat16) for shape in SHAPES)
        start = torch.cat([weight.detach().flatten() for weight in model])
        optimizer = AdamW(model.parameters(), 2e-3, weight_decay=0.1, fused=True)
        monitor = GradMonitor(model, optimizer, update_rounding="stochastic")
        for weight in model:
            weight.grad = torch.randn_like(weight)
        model[0].grad[0] = math.nan
        with _served_by(rounding_step, name):
            optimizer.step()
            optimizer.step()
        del monitor
        moments = [
            state[k] for k in ("exp_avg", "exp_avg_sq") for state in optimizer.state.values()
        ]
        results.append(torch.cat([tensor.detach().flatten() for tensor in [*model, *moments]]))
    assert all(result[0].isnan() for result in results)
    assert (results[0] != results[1]).float().mean() < 1e-3
    assert (results[0][: len(start)] != start).float().mean() > 0.3


CHECKS = [
    norms_equal_float64s,
    optimizer_metrics_equal_torchs,
    optimizer_metrics_take_few_launches,
    rounding_equals_torchs,
]

if __name__ == "__main__":
    for check in CHECKS:
        check(torch.device("cpu"))
