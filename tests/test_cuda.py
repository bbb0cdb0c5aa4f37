"""The monitor on a GPU."""

import math
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from torchtune_gradnorm import GradMonitor, Mean, clip_grad_norm_, get_total_norm

import oracle
from ranks import launch
from runs import EVERYTHING, assert_agree

DEVICE = "cuda"
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_largest_tensor_is_exact_with_no_large_temporary(dtype):
    block = torch.randn(1_000_003, device="cuda").to(dtype)
    tensor = block.repeat(263)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    norm = float(get_total_norm([tensor, block.cpu()]))
    assert torch.cuda.max_memory_allocated() - before < 16 << 20
    assert norm == pytest.approx(oracle.norm(block) * math.sqrt(264), rel=1e-6)


@pytest.mark.parametrize("order", [2, 3])
def test_many_small_tensors_and_a_strided_one_bring_no_large_temporary(order):
    sizes = [[1 << 29], [2048, 2048], *[[8]] * 2000]
    tensors = [torch.ones(size, dtype=torch.bfloat16, device="cuda").t() for size in sizes]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    norm = float(get_total_norm(tensors, order))
    assert torch.cuda.max_memory_allocated() - before < 64 << 20
    assert norm == pytest.approx(sum(map(math.prod, sizes)) ** (1 / order), rel=1e-6)


def test_fp16_overflow_is_skipped_and_the_next_norm_is_unscaled():
    model, scaler = nn.Linear(4, 1, bias=False).cuda(), torch.amp.GradScaler(init_scale=2.0**16)
    monitor = GradMonitor(model, torch.optim.SGD(model.parameters()), scaler=scaler)
    for _ in range(2):  # 2^16 overflows fp16, and half of it does not.
        with torch.autocast("cuda", torch.float16):
            loss = model(torch.ones(1, 4, device="cuda")).float().sum()
        scaler.scale(loss).backward()
        metrics = monitor.step()
        scaler.update()
        model.zero_grad()
    assert metrics == {"grad_norm": pytest.approx(2), "skipped_steps": 1}


def test_an_8_bit_optimizer_of_bitsandbytes_is_clipped(tmp_path):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    model = nn.Linear(128, 128, bias=False, device=DEVICE)
    optimizer = bitsandbytes.optim.AdamW8bit(model.parameters())
    monitor = GradMonitor(model, optimizer, clip_grad_norm=1.0, log_optimizer_metrics=True)
    model.weight.grad = torch.ones_like(model.weight)
    metrics = monitor.step()
    assert metrics["grad_norm"] == pytest.approx(128)
    assert oracle.norm(model.weight.grad) == pytest.approx(1)
    assert metrics["l2_norm/param/weight"] == pytest.approx(oracle.norm(model.weight))


def test_stochastic_rounding_moves_the_mean_weight_as_float64_does():
    means = []
    for dtype in (torch.bfloat16, torch.float64):
        model = nn.ParameterList([torch.full((1 << 16,), 1.5, dtype=dtype, device=DEVICE)])
        optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5, fused=True)
        monitor = GradMonitor(model, optimizer, update_rounding="stochastic")
        model[0].grad = torch.ones_like(model[0])
        for _ in range(200):
            monitor.step()
        means.append(1.5 - model[0].detach().double().mean().item())
    assert means[0] == pytest.approx(means[1], rel=0.03)


def test_the_triton_kernels_are_right():
    for check in pytest.importorskip("triton_checks").CHECKS:
        check(torch.device(DEVICE, 0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_large_tensors_metrics_repeat_exactly_and_equal_those_without_triton(dtype, monkeypatch):
    def metrics():
        torch.manual_seed(0)
        model = nn.Linear(8191, 4199, dtype=dtype, device=DEVICE)
        optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5, fused=True)
        model.weight.grad, model.bias.grad = map(torch.rand_like, model.parameters())
        found = GradMonitor(model, optimizer, **EVERYTHING).step()
        exact = oracle.norm(model.weight.grad, model.bias.grad)
        assert found["grad_norm"] == pytest.approx(exact, rel=1e-6)
        return found

    choice = "torchtune_gradnorm.monitor.reduce.kernels._module_name"
    monkeypatch.setattr(choice, {DEVICE: "triton_kernel"}.get)
    assert (first := metrics()) == metrics() == metrics()
    monkeypatch.setattr(choice, {}.get)
    assert first == pytest.approx(metrics(), rel=1e-5)


@pytest.mark.parametrize(("optimizer_metrics", "waits"), [(False, 1), (True, 2)])
def test_the_host_waits_once_for_each_reduction(optimizer_metrics, waits):
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(20))).cuda()
    options = {"clip_grad_norm": 1e-3, "log_layer_norms": True, "log_noise_scale": True}
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    monitor = GradMonitor(model, optimizer, log_optimizer_metrics=optimizer_metrics, **options)
    batches = torch.randn(2, 8, 64, device="cuda")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        for batch in batches:
            (loss := model(batch).sum()).backward()
            monitor.add_micro_batch(8)
        monitor.step({"loss": Mean(loss, 8)})
        torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) == waits


def _sharded_step(backend):
    dist.init_process_group(backend)
    torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())
    mesh = DeviceMesh.from_group(dist.group.WORLD, DEVICE)

    def sharded(whole):
        own = whole.chunk(mesh.size())[dist.get_rank()].to(DEVICE)
        return DTensor.from_local(own, mesh, [Shard(0)], shape=whole.shape, stride=whole.stride())

    return _clipped_step(sharded)


def _clipped_step(place):
    torch.manual_seed(0)
    model = nn.ParameterList(place(torch.randn(rows, 33)) for rows in (5, 4096))
    for weight in model:
        weight.grad = place(torch.randn(weight.shape))
    norm = float(clip_grad_norm_(model.parameters(), 100.0))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    return GradMonitor(model, optimizer, clip_grad_norm=1.0, **EVERYTHING).step({"first": norm})


@pytest.mark.parametrize(("backend", "ranks"), [("nccl", 1), ("gloo", 2), ("nccl", 2)])
def test_shards_give_the_metrics_of_whole_tensors_in_float64(backend, ranks):
    """gloo lets two ranks share one GPU."""
    if backend == "nccl" and ranks > torch.cuda.device_count():
        pytest.skip(f"needs {ranks} GPUs")
    wanted = _clipped_step(torch.Tensor.double)
    del wanted["update_lost_fraction"]
    assert_agree(launch(ranks, _sharded_step, backend), [wanted] * ranks)
