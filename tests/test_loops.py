"""`GradMonitor` in loops that change the model, wrap the optimizer, or own its step."""

import copy
import math
import os
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.optim import SGD, AdamW

from torchtune_gradnorm import GradMonitor, Mean, SettingError
from torchtune_gradnorm.monitor import parameter_gradients

import oracle
from ranks import launch
from runs import ROOT, assert_agree, assert_same_weights, stored


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))


def backward(model, factor=1):
    model.zero_grad()
    (model(torch.randn(8, 4)).square().sum() * factor).backward()
    return oracle.norm(*(p.grad for p in model.parameters() if p.grad is not None))


def warnings_in(caplog):
    return [
        record.message for record in caplog.records if record.name.startswith("torchtune_gradnorm")
    ]


def test_before_and_after_step_make_the_same_run_as_step(tmp_path):
    def run(folder, owns_step):
        model = network()
        optimizer = AdamW(model.parameters(), fused=True)
        options = {"clip_grad_norm": 1, "log_optimizer_metrics": True, "output_dir": folder}
        monitor = GradMonitor(model, optimizer, **options)
        for factor in (1, math.nan, 1):
            backward(model, factor)
            if owns_step:
                assert monitor.step({"lr": 0.5}) is monitor.metrics
                continue
            if monitor.before_step({"lr": 0.5}):
                assert oracle.norm(*(p.grad for p in model.parameters())) == pytest.approx(1)
                optimizer.step()
            assert monitor.after_step() is monitor.metrics
        return stored(folder).metrics, model.state_dict()

    whole, split = run(tmp_path / "whole", True), run(tmp_path / "split", False)
    assert [step["skipped_steps"] for step in split[0]] == [0, 1, 1]
    assert_agree(split[0], whole[0])
    assert_same_weights(split[1], whole[1], 1e-7)


def test_before_and_after_step_must_take_turns():
    model = network()
    monitor = GradMonitor(model, SGD(model.parameters()))
    with pytest.raises(SettingError, match="call before_step"):
        monitor.after_step()
    monitor.before_step()
    with pytest.raises(SettingError, match="call after_step"):
        monitor.before_step()


def test_a_number_or_a_scalar_tensor_is_a_mean_of_weight_one():
    model = network()
    monitor = GradMonitor(model, SGD(model.parameters()))
    metrics = monitor.step({"loss": torch.tensor(1.5, requires_grad=True), "lr": 1e-3, "n": 2})
    assert [metrics[name] for name in ("loss", "lr", "n")] == [1.5, 1e-3, 2]
    assert monitor.step()["skipped_steps"] == 0  # No loss at all is not a loss without targets.
    with pytest.raises(TypeError, match=r"Give loss as one number, as Mean\("):
        monitor.step({"loss": torch.ones(2)})


def test_a_resized_embedding_has_its_true_norm():
    from test_hf import build_model

    model = build_model(lora=False)
    monitor = GradMonitor(
        model, SGD(model.parameters(), lr=0), clip_grad_norm=0.5, log_layer_norms=True
    )
    model.resize_token_embeddings(500, mean_resizing=False)
    tokens = torch.randint(500, (2, 9))
    model(tokens, labels=tokens).loss.backward()
    wanted = oracle.gradient_metrics({name: p.grad for name, p in model.named_parameters()})
    assert_agree([monitor.step()], [wanted], rel=1e-6)
    assert oracle.norm(*(p.grad for p in model.parameters())) == pytest.approx(0.5)


@pytest.mark.parametrize(
    "replace",
    [
        lambda model: model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True),
        lambda model: model.__setitem__(2, nn.Linear(4, 1)),
    ],
)
def test_parameters_that_the_optimizer_no_longer_trains_are_refused(replace):
    model = network()
    monitor = GradMonitor(model, SGD(model.parameters()))
    backward(model)
    monitor.step()
    replace(model)
    backward(model)
    with pytest.raises(SettingError, match=r"\.weight was replaced, and the optimizer still holds"):
        monitor.step()


def test_an_optimizer_of_another_model_is_refused():
    backward(model := network())
    with pytest.raises(SettingError, match="none of the model's parameters"):
        GradMonitor(model, SGD(network().parameters())).step()


def test_one_line_names_gradients_that_no_watched_optimizer_holds(caplog):
    model = network()
    model[0].requires_grad_(False)
    monitor = GradMonitor(model, SGD(model[2].parameters(), lr=0))
    for step in range(4):
        model[0].requires_grad_(step >= 2)
        backward(model)
        assert monitor.step()["grad_norm"] == pytest.approx(
            oracle.norm(model[2].weight.grad, model[2].bias.grad)
        )
        assert len(warnings_in(caplog)) == (step >= 2)
    assert "leaves out 0.weight and 1 more" in warnings_in(caplog)[0]


def test_the_noise_scale_leaves_out_the_step_in_which_layers_are_unfrozen():
    model = network()
    model[0].requires_grad_(False)
    monitor = GradMonitor(model, SGD(model.parameters(), lr=0), log_noise_scale=True)
    model[0].requires_grad_(True)
    for step in range(2):
        model.zero_grad()
        batches, summed = torch.randn(2, 3, 4), []
        for batch in batches:
            with monitor.paused():
                gradients = torch.autograd.grad(model(batch).square().sum(), [*model.parameters()])
            summed.append(torch.cat([gradient.flatten() for gradient in gradients]))
            (model(batch).square().sum() / 6).backward()
            monitor.add_micro_batch(3)
        assert ("noise_scale/trace" in monitor.step()) == bool(step)
    assert_agree([monitor.metrics], [oracle.noise_terms(summed, [3, 3])])


def test_lbfgs_and_a_copy_of_the_monitor_are_refused():
    model = network()
    with pytest.raises(SettingError, match="LBFGS"):
        GradMonitor(model, torch.optim.LBFGS(model.parameters()))
    with pytest.raises(SettingError, match="state_dict"):
        copy.deepcopy(GradMonitor(model, SGD(model.parameters()), log_noise_scale=True))


def test_a_compiled_step_is_the_same_step():
    def run(wrap):
        model = network()
        monitor = GradMonitor(model, AdamW(model.parameters(), fused=True), clip_grad_norm=1)
        step = wrap(monitor.step)
        return [(backward(model), step({"loss": 1.0}))[1] for _ in range(3)], model.state_dict()

    compiled, plain = run(lambda step: torch.compile(step, backend="eager")), run(lambda step: step)
    assert compiled[0] == plain[0]
    assert_same_weights(compiled[1], plain[1])


def test_a_device_whose_fused_adam_ignores_the_scale_is_clipped_by_a_pass(monkeypatch):
    gradient = torch.tensor([3.0, 4.0])
    optimizer = AdamW([nn.Parameter(torch.zeros(2))], fused=True)
    optimizer.param_groups[0]["params"] = [
        SimpleNamespace(device=torch.device("mps"), grad=gradient)
    ]
    monkeypatch.setattr(optimizer, "step", lambda: None)
    parameter_gradients._step_scaled(optimizer, 0.2)
    assert gradient.tolist() == pytest.approx([0.6, 0.8])


def test_records_stay_in_their_folder_after_a_chdir_and_end_on_the_last_step(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = network()
    monitor = GradMonitor(model, SGD(model.parameters()), output_dir="run", log_every_n_steps=2)
    for step in range(3):
        monitor.step()
        (tmp_path / str(step)).mkdir()
        os.chdir(tmp_path / str(step))
    del monitor
    assert stored(tmp_path / "run").steps == [2, 3]


def test_a_monitor_goes_back_in_the_middle_of_a_run(tmp_path):
    model = network()
    monitor = GradMonitor(model, SGD(model.parameters(), lr=0), output_dir=tmp_path)
    monitor.step({"loss": 1})
    state = monitor.state_dict()
    first_result = monitor.result
    backward(model, math.nan)
    monitor.step({"loss": 2})
    monitor.load_state_dict(state)
    backward(model)
    assert monitor.step({"loss": Mean(6, 2)})["skipped_steps"] == 0
    assert [step["loss"] for step in stored(tmp_path).metrics] == [1, 3]
    assert (stored(tmp_path).incidents, first_result.metrics["loss"]) == ([], 1)


def _accelerate_loops(scaled):
    from accelerate import Accelerator

    results = []
    for is_monitored in (True, False):
        accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), network()
        if scaled:  # Accelerate makes one only on a GPU.
            accelerator.scaler, accelerator.native_amp = torch.amp.GradScaler("cpu"), False
        optimizer = accelerator.prepare(AdamW(model.parameters(), lr=0.1, eps=0.1, fused=True))
        monitor = (
            GradMonitor(model, optimizer, clip_grad_norm=1, log_optimizer_metrics=True)
            if is_monitored
            else None
        )
        history, losses = [], []
        for number, batch in enumerate(torch.randn(8, 3, 4)):
            with accelerator.accumulate(model):
                losses.append(model(batch).square().sum())
                accelerator.backward(losses[-1] * (1e36 if scaled and number == 2 else 1))
                if monitor:
                    history.append(monitor.step({"loss": losses[-1]}))
                else:
                    if accelerator.sync_gradients:
                        if scaled:
                            accelerator.scaler.unscale_(optimizer.optimizer)
                        norm = float(nn.utils.clip_grad_norm_(model.parameters(), 1))
                        history += [{}, {"loss": sum(losses[-2:]).item() / 2}]
                        history[-1] |= {"grad_norm": norm} if math.isfinite(norm) else {}
                    optimizer.step()
                optimizer.zero_grad()
        results.append((history, model.state_dict(), scaled and accelerator.scaler.get_scale()))
    return results


@pytest.mark.parametrize("scaled", [False, True])
def test_accelerates_usual_loop_trains_as_without_us(scaled):
    [(ours, theirs)] = launch(0, _accelerate_loops, scaled)
    assert ours[0][::2] == [{}] * 4
    assert_agree(ours[0], theirs[0])
    assert_same_weights(ours[1], theirs[1], 1e-6)
    assert ours[2] == theirs[2] == (scaled and 2**15)
    assert ours[0][-1]["l2_norm/update/0.weight"] > 0


def _lightning_steps():
    from lightning.fabric import Fabric
    from lightning.pytorch.core.optimizer import LightningOptimizer
    from lightning.pytorch.strategies import SingleDeviceStrategy

    strategy = SingleDeviceStrategy("cpu")
    strategy.optimizer_step = lambda optimizer, closure: optimizer.step(closure)

    def in_lightning(optimizer):
        return LightningOptimizer._to_lightning_optimizer(optimizer, strategy)

    results = []
    for wrap in (
        lambda optimizer: optimizer,
        Fabric(accelerator="cpu").setup_optimizers,
        in_lightning,
    ):
        model = network()
        monitor = GradMonitor(model, wrap(AdamW(model.parameters())), log_optimizer_metrics=True)
        backward(model)
        results.append(monitor.step())
    return results


def test_lightnings_optimizers_are_seen_through():
    [(bare, *wrapped)] = launch(0, _lightning_steps)
    assert wrapped == [bare, bare]
    assert bare["l2_norm/update/0.weight"] > 0


def test_the_docs_framework_is_measured_clipped_and_guarded(tmp_path, monkeypatch):
    from test_commands import python_blocks

    monkeypatch.chdir(tmp_path)
    scope = {}
    for block in python_blocks(ROOT / "docs/architecture.md"):
        exec(block, scope)
    model = network()
    engine = SimpleNamespace(model=model, optimizer=SGD(model.parameters(), lr=1), gradients={})
    monitor = GradMonitor(
        model, engine.optimizer, source=scope["EngineGradients"](engine), clip_grad_norm=1
    )
    for value, applied in ((2.0, True), (math.nan, False)):
        engine.gradients = {name: torch.full_like(p, value) for name, p in model.named_parameters()}
        assert monitor.before_step() == applied
        assert monitor.after_step()["grad_norm"] == pytest.approx(5 * value, nan_ok=True)
        assert oracle.norm(*engine.gradients.values()) == pytest.approx(applied * 1.0)
