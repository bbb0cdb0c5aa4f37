"""The paths that only a GPU takes."""

import math
import warnings

import pytest
import torch
from torch import nn

from torchtune_gradnorm import GradMonitor, Mean, get_total_norm

import oracle
import parts
from runs import EVERYTHING, TIED, assert_agree, data, in_steps, start_weights, train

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


def test_a_paged_optimizer_resumes_from_a_background_save(tmp_path):
    pytest.importorskip("bitsandbytes")
    model = TIED | {"embed_dim": 256, "intermediate_dim": 512}  # Smaller states are not paged.
    changes = {"device": "cuda", "epochs": 2, "enable_async_checkpointing": True, "model": model}
    changes["optimizer"] = {"_component_": "bitsandbytes.optim.PagedAdamW", "lr": 1e-3}
    whole = train(tmp_path, **changes).metrics
    resumed = train(tmp_path, resume_from_checkpoint=True, **changes).metrics
    assert_agree(resumed, whole, rel=1e-4)


@pytest.mark.parametrize("ranks", [0, 2])
@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
def test_a_step_checkpoint_resumes_in_the_middle_of_an_epoch(tmp_path, ranks, rounding):
    if ranks > torch.cuda.device_count():
        pytest.skip(f"needs {ranks} GPUs")
    changes = {"device": DEVICE, "dtype": "bf16", "update_rounding": rounding, "ranks": ranks}
    changes |= {"dataset": data(40), "save_every_n_steps": 3, "batch_size": 4 // max(ranks, 1)}
    whole = train(tmp_path, **changes).metrics
    assert not (tmp_path / "checkpoints/step_10").exists()
    assert_agree(train(tmp_path, resume_from_checkpoint=True, **changes).metrics, whole, rel=1e-2)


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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_norm_in_float32_and_the_triton_kernel_keep_their_precision(dtype, monkeypatch):
    results = []
    for use_triton in "01":
        monkeypatch.setenv("TORCHTUNE_GRADNORM_TRITON", use_triton)
        torch.manual_seed(0)
        model = nn.Linear(8191, 4099, dtype=dtype, device=DEVICE)
        optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5, fused=True)
        model.weight.grad, model.bias.grad = map(torch.rand_like, model.parameters())
        results.append(GradMonitor(model, optimizer, log_optimizer_metrics=True).step())
    exact = oracle.norm(model.weight.grad, model.bias.grad)
    assert results[0]["grad_norm"] == pytest.approx(exact, rel=1e-6)
    assert results[1] == pytest.approx(results[0], rel=1e-5)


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


@pytest.mark.parametrize(
    ("ranks", "changes"),
    [
        (0, {}),
        (0, {"optimizer_in_bwd": True, "clip_grad_norm": "inf"}),
        (0, {"enable_activation_checkpointing": True, "enable_activation_offloading": True}),
        (0, {"compile": True}),
        (1, {"fsdp_cpu_offload": True}),
        (2, {"log_noise_scale": True}),
        (2, {"fsdp_cpu_offload": True, "log_noise_scale": True}),
    ],
)
def test_the_recipe_agrees_with_the_oracle(tmp_path, ranks, changes):
    if ranks > torch.cuda.device_count():
        pytest.skip(f"needs {ranks} GPUs")
    changes = {"clip_grad_norm": 0.5, "log_peak_memory_stats": True} | EVERYTHING | changes
    changes |= {"device": "cuda", "batch_size": 4 // max(ranks, 1)}
    run = train(tmp_path, ranks=ranks, environment={"NVIDIA_TF32_OVERRIDE": "0"}, **changes)
    steps, limit = in_steps(parts.samples(12), 4), float(changes["clip_grad_norm"])
    assert_agree(
        run.metrics, oracle.train(oracle.Llama(start_weights()), steps, limit=limit), rel=1e-3
    )
    assert run.metrics[0]["peak_memory_alloc"] > 0
