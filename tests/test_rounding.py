"""`update_rounding=stochastic`: no bias, equal replicas, exact resumes, and true metrics."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from test_hf import build_trainer
from torch import nn

from torchtune_gradnorm import GradMonitor, SettingError

from ranks import launch, on_ranks
from runs import TP_PLAN, UNTIED, assert_same_weights, data, saved_weights, timeless, train

STOCHASTIC = {"update_rounding": "stochastic"}


def watched(values, kind=torch.optim.AdamW, options=STOCHASTIC, **keywords):
    model = nn.ParameterList([values.clone()])
    optimizer = kind(model.parameters(), **keywords)
    return model[0], optimizer, GradMonitor(model, optimizer, **options)


def test_ten_thousand_tiny_updates_move_the_mean_as_in_float64(either_path):
    """Each is a 400th of a bf16 unit. The second moment must decay too, as the gradient drops."""
    start = torch.full((2048,), 1.5)
    runs = [watched(start.to(dtype), lr=2e-5) for dtype in (torch.bfloat16, torch.float64)]
    for step in range(10_000):
        for weight, optimizer, _ in runs:
            weight.grad = torch.full_like(weight, 1.0 if step < 2000 else 0.25)
            optimizer.step()
    (ours, optimizer, _), (exact, reference, _) = runs
    assert float(exact.detach().mean()) < 1.4
    for found, wanted in (
        (ours, exact),
        (optimizer.state[ours]["exp_avg_sq"], reference.state[exact]["exp_avg_sq"]),
    ):
        error = (found.double() - wanted).detach()
        assert abs(error.mean()) < 4 * error.std() / math.sqrt(len(error))


@settings(max_examples=12)
@given(
    kind=st.sampled_from([torch.optim.Adam, torch.optim.AdamW]),
    fused=st.booleans(),
    maximize=st.booleans(),
    limit=st.sampled_from([None, 1.0]),
)
def test_a_step_lands_on_a_neighbour_of_the_exact_one(either_path, kind, fused, maximize, limit):
    start, gradient = torch.randn(2, 70, 30).bfloat16()
    keywords = {"lr": 0.01, "weight_decay": 0.3, "eps": 0.1, "fused": fused, "maximize": maximize}
    results = []
    for dtype in (torch.bfloat16, torch.float64):
        options = STOCHASTIC | {"clip_grad_norm": limit}
        weight, _, monitor = watched(start.to(dtype), kind, options, **keywords)
        weight.grad = gradient.to(dtype, copy=True)
        monitor.step()
        assert weight.grad is not None
        results.append(weight.detach().double())
    unit = 2.0 ** (results[1].abs().log2().floor() - 7)
    errors = (results[0] - results[1]) / unit.clamp(min=1e-4)
    assert errors.abs().max() < 1.5
    assert abs(errors.mean()) < 0.05


def test_both_paths_round_alike_and_keep_a_nan(monkeypatch):
    start, gradient = torch.randn(2, 200_000).bfloat16()
    gradient[0], results = math.nan, []
    for _ in range(2):
        weight, optimizer, _ = watched(start)
        optimizer.step(lambda weight=weight: setattr(weight, "grad", gradient))
        results.append(weight.detach())
        monkeypatch.setattr("torchtune_gradnorm.monitor.reduce.kernels._module_name", {}.get)
    assert all(result[0].isnan() for result in results)
    assert (results[0] != results[1]).float().mean() < 1e-3 < (results[0] != start).float().mean()


def test_lost_updates_are_named_early_with_the_cure_and_then_are_not_lost(caplog):
    for rounding, lost in (("nearest", 1), ("stochastic", 0)):
        caplog.clear()
        options = {"update_rounding": rounding, "log_optimizer_metrics": True}
        weight, _, monitor = watched(torch.ones(999).bfloat16(), options=options, lr=1e-5)
        for _ in range(20):
            weight.grad = torch.ones_like(weight)
            metrics = monitor.step()
        assert metrics["update_lost_fraction"] == lost
        assert metrics["l2_norm/update/0"] == pytest.approx(1.01e-5 * 999**0.5, rel=0.01)
        assert sum("update_rounding=stochastic" in line for line in caplog.messages) == lost


def test_where_it_cannot_apply_it_is_refused_or_says_so(caplog):
    with pytest.raises(SettingError, match="SGD cannot do it"):
        watched(torch.ones(2).bfloat16(), torch.optim.SGD)
    with pytest.raises(SettingError, match="amsgrad"):
        watched(torch.ones(2).bfloat16(), amsgrad=True)
    watched(torch.ones(2))
    assert "changes nothing" in caplog.text


def _replicas():
    from torchao.optim import AdamW8bit

    torch.compiler.set_stance("force_eager")
    results = []
    for kind in (torch.optim.AdamW, AdamW8bit):
        torch.manual_seed(0)
        model = nn.Linear(64, 64).bfloat16()
        start, wrapped = copy.deepcopy(model), nn.parallel.DistributedDataParallel(model)
        optimizer = kind(model.parameters(), lr=1e-5)
        monitor = GradMonitor(wrapped, optimizer, **STOCHASTIC)
        torch.manual_seed(dist.get_rank())
        for _ in range(10):
            wrapped(torch.randn(4, 64).bfloat16()).sum().backward()
            monitor.step()
            optimizer.zero_grad()
        is_large = start.weight.abs() > 0.05  # Rounding to nearest would not move these.
        results.append((model.state_dict(), (model.weight != start.weight)[is_large].any()))
    return results


def test_replicas_round_alike():
    for (first, has_moved), (second, _) in zip(*on_ranks(2, _replicas), strict=True):
        assert has_moved
        assert_same_weights(first, second)


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (0, {"optimizer_in_bwd": True}),
        (2, {"batch_size": 2, "clip_grad_norm": 0.1}),
        (2, {"model": UNTIED, "tensor_parallel_dim": 2, "tensor_parallel_plan": TP_PLAN}),
    ],
)
def test_a_recipe_resumes_exactly_and_its_checkpoint_moves_between_roundings(
    tmp_path, ranks, layout
):
    changes = {"dtype": "bf16", "dataset": data(16), "epochs": 2, "log_optimizer_metrics": True}
    changes |= layout | {"ranks": ranks}
    whole = train(tmp_path, **changes | STOCHASTIC)
    weights = saved_weights(tmp_path, 1)
    assert (weights["norm.scale"] != 1).any()
    changes["resume_from_checkpoint"] = True
    assert timeless(train(tmp_path, **changes | STOCHASTIC).metrics) == timeless(whole.metrics)
    assert_same_weights(saved_weights(tmp_path, 1), weights)
    nearest = train(tmp_path, **changes).metrics
    assert nearest[4]["loss"] == whole.metrics[4]["loss"]
    assert nearest[4]["update_lost_fraction"] > whole.metrics[4]["update_lost_fraction"] == 0


def _trainer(folder):
    from torchtune_gradnorm.hf import attach

    moved = []
    for rounding in ("nearest", "stochastic"):
        trainer = build_trainer(folder)
        trainer.model.bfloat16()
        attach(trainer, update_rounding=rounding)
        trainer.train()
        moved.append(bool((trainer.model.model.norm.weight != 1).any()))
    return moved


def test_it_is_one_keyword_in_the_trainer(tmp_path):
    assert launch(0, _trainer, tmp_path) == [[False, True]]
