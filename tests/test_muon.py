"""Muon's update, against the change that torch's own step makes to weights held in float64."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import SGD, AdamW, Muon, NAdam, RMSprop
from torch.profiler import profile

from torchtune_gradnorm import GradMonitor

import oracle
from ranks import on_ranks
from runs import assert_agree

SETTINGS = [
    {},
    {"nesterov": False, "weight_decay": 0.5},
    {"adjust_lr_fn": "match_rms_adamw", "ns_steps": 3, "momentum": 0.3, "weight_decay": 0},
]


def _steps(settings, is_sharded=False):
    """Ours and the true values of three steps. The bias is AdamW's."""

    def build(dtype):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(9, 21), nn.Linear(21, 5, bias=False)).to(dtype)
        if is_sharded:
            fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
        matrices = [model[0].weight, model[1].weight]
        return model, [Muon(matrices, lr=0.02, **settings), AdamW([model[0].bias])]

    def whole(tensor):
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    (model, optimizers), (twin, twins) = build(torch.float32), build(torch.float64)
    monitor, found, wanted = GradMonitor(model, optimizers, log_optimizer_metrics=True), [], []
    for _ in range(3):
        for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
            gradient = torch.randn(ours.shape)
            ours.grad = (
                distribute_tensor(gradient, ours.device_mesh, ours.placements)
                if is_sharded
                else gradient
            )
            theirs.grad = ours.grad.double()
        before = copy.deepcopy(twin.state_dict())
        found.append(monitor.step())
        for optimizer in twins:
            optimizer.step()
        moment = twins[0].state[twin[1].weight]["momentum_buffer"]
        wanted.append({"l2_norm/moment/1.weight": oracle.norm(whole(moment))})
        for name, weight in twin.state_dict().items():
            wanted[-1][f"l2_norm/update/{name}"] = oracle.norm(whole(weight - before[name]))
            wanted[-1][f"l2_norm/param/{name}"] = oracle.norm(whole(weight))
    return found, wanted


@pytest.mark.parametrize("settings", SETTINGS)
def test_muon_and_adamw_each_get_their_real_change(settings, either_path):
    assert_agree(*_steps(settings))


def test_under_fsdp2():
    for found, wanted in on_ranks(2, _steps, {}, True):
        assert_agree(found, wanted)


@pytest.mark.parametrize("nesterov", [True, False])
def test_in_bf16_it_changes_no_weight_and_leaves_out_what_it_cannot_know(nesterov):
    def run(**options):
        torch.manual_seed(0)
        model = nn.Linear(40, 30, bias=False).bfloat16()
        optimizer = Muon(model.parameters(), lr=0.02, nesterov=nesterov)
        monitor = GradMonitor(model, optimizer, on_divergence="ignore", **options)
        for _ in range(3):
            model.weight.grad = torch.randn_like(model.weight)
            before, metrics = model.weight.detach().double(), monitor.step()
        return model.weight, oracle.norm(model.weight - before), metrics

    weight, change, metrics = run(log_optimizer_metrics=True)
    assert torch.equal(weight, run()[0])
    assert metrics.get("l2_norm/update/weight") == (
        pytest.approx(change, rel=0.03) if nesterov else None
    )


def test_memory_does_not_grow_with_the_number_of_matrices():
    def peak(count):
        model = nn.ParameterList(torch.randn(32, 256) for _ in range(count))
        for weight in model:
            weight.grad = torch.randn_like(weight)
        optimizer = Muon(model.parameters())
        monitor = GradMonitor(model, optimizer, log_optimizer_metrics=True)
        monitor.before_step()
        optimizer.step()
        with profile(profile_memory=True) as profiler:
            monitor.after_step()
        events = sorted(profiler.profiler.kineto_results.events(), key=lambda e: e.start_ns())
        sizes = torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"])
        return int(sizes.cumsum(0).max()) / model[0].nbytes

    assert 1 < peak(1) <= peak(12) < 7


def test_each_optimizer_gets_the_metrics_that_it_can_have(caplog):
    model = nn.ParameterList(torch.randn(2, 3) for _ in range(4))
    kinds = (Muon, SGD, NAdam, RMSprop)
    optimizers = [kind([weight]) for kind, weight in zip(kinds, model, strict=True)]
    monitor = GradMonitor(model, optimizers, log_optimizer_metrics=True)
    for _ in range(2):
        sum(weight.sum() for weight in model).backward()
        metrics = monitor.step()
    for metric, having in {"param": "0123", "moment": "02", "update": "01"}.items():
        assert "".join(key[-1] for key in metrics if key.startswith(f"l2_norm/{metric}/")) == having
    [first, second] = caplog.messages
    assert "NAdam get no update" in first and "RMSprop get no moment and update" in second
