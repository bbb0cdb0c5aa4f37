"""The verdict on real runs through `gradnorm check`, its rules on made-up series, and rollback."""

import json
import math
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from test_hf import build_trainer, run_trainer
from torch import nn

from torchtune_gradnorm import DivergenceError, GradMonitor, SettingError, read_metrics
from torchtune_gradnorm.analysis.judge import Judge
from torchtune_gradnorm.cli import main
from torchtune_gradnorm.records.history import History

import parts
from ranks import launch
from runs import attempt, stored

PLAIN = [f"log_{key}=False" for key in ("layer_norms", "optimizer_metrics", "noise_scale")]


def demo(folder, *overrides, ranks=0):
    common = [f"output_dir={folder}", "dataset.corrupted=[]", "run_val_every_n_steps=100", *PLAIN]
    return attempt(folder, ranks=ranks, config="gradnorm/demo", overrides=[*common, *overrides])


@pytest.fixture
def check(capsys):
    def run(folder):
        capsys.readouterr()
        try:
            main(["check", str(folder), "--json"])
        except SystemExit as exit_:
            return json.loads(capsys.readouterr().out or "{}") | {"exit": exit_.code}
        return json.loads(capsys.readouterr().out) | {"exit": 0}

    return run


def test_a_healthy_run_stays_healthy_through_a_skipped_spike(tmp_path, check):
    run = demo(tmp_path, "dataset.size=800", "dataset.corrupted=[700]", "shuffle=False")
    found = check(tmp_path)
    assert (found["verdict"], found["state"], found["exit"]) == ("healthy", "finished", 0)
    assert [incident["culprit"]["index"] for incident in run.incidents] == [700]
    assert ("Verdict: healthy" in run.stderr, "warning" in run.stderr) == (True, False)
    assert check(tmp_path / "absent")["exit"] == 2


def test_a_blown_up_run_has_diverged_and_gets_no_tuning_advice(tmp_path, check):
    run = demo(tmp_path, "optimizer.lr=3", "clip_grad_norm=null", "dataset.size=400")
    found = check(tmp_path)
    assert (found["verdict"], found["exit"]) == ("diverged", 1)
    assert 2 <= found["step"] <= 4
    assert float(found["fix"].removeprefix("optimizer.lr=")) <= 0.01
    assert not {"Clipping", "Batch size"} & {finding["topic"] for finding in found["findings"]}
    assert "Finished, but not healthy" in run.stderr


@pytest.mark.parametrize("rate", [0.3, 0.05])
def test_too_high_a_rate_is_named_and_no_sample_is_blamed(tmp_path, check, rate):
    run = demo(tmp_path, f"optimizer.lr={rate}")
    found = check(tmp_path)
    assert found["verdict"] == "unstable"
    assert "learning rate is likely too high" in found["cause"]
    assert not any(incident["culprit"] for incident in run.incidents)


def test_a_run_that_turns_to_nan_is_warned_at_once_and_has_failed(tmp_path, check):
    run = demo(tmp_path, "optimizer.lr=1e4")
    found = check(tmp_path)
    assert (found["verdict"], found["state"]) == ("failed", "failed")
    assert "too high" in found["cause"]
    assert "steps in a row were skipped" in found["evidence"]
    assert any(f"at step {step} the run's verdict" in run.stderr for step in (2, 3, 4))


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [(["optimizer.lr=1e-8"], "too low"), (["optimizer.lr=1e-6", "dtype=bf16"], "lost to rounding")],
)
def test_a_run_that_learns_nothing_has_stalled(tmp_path, check, overrides, cause):
    demo(tmp_path, "dataset.size=440", *overrides)
    found = check(tmp_path)
    assert (found["verdict"], cause in found["cause"]) == ("stalled", True)


def test_a_killed_run_gives_its_state_and_its_steps(tmp_path, check):
    demo(tmp_path, "dataset.size=80")
    [file] = tmp_path.glob("gradnorm/*.jsonl")
    lines = file.read_text().splitlines(keepends=True)
    file.write_text("".join(line for line in lines if json.loads(line)["step"] <= 5))
    found = check(tmp_path)
    assert (found["state"], found["steps_done"], found["planned_steps"]) == ("unfinished", 5, 20)
    assert found["verdict"] == "unknown"


def loop(losses, **options):
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    monitor = GradMonitor(model, optimizer, **options)
    for loss in losses:
        model(torch.ones(2)).sum().backward()
        monitor.step({"loss": loss})
        optimizer.zero_grad()
    return monitor


def test_a_loss_that_is_nan_beside_a_finite_gradient_is_one_incident(tmp_path, check):
    loop([2.0] * 30 + [math.nan] * 70, output_dir=tmp_path)
    assert [incident["kind"] for incident in stored(tmp_path).incidents] == ["loss"]
    assert "not finite at last" in History.load(tmp_path).summary
    assert (check(tmp_path)["verdict"], check(tmp_path)["step"]) == ("diverged", 31)


def test_stop_ends_your_own_loop_and_rollback_is_refused(tmp_path, check):
    with pytest.raises(DivergenceError, match="diverged, from step 31"):
        loop([2.0] * 30 + [20.0] * 70, output_dir=tmp_path, on_divergence="stop")
    assert (check(tmp_path)["verdict"], check(tmp_path)["steps_done"]) == ("diverged", 35)
    with pytest.raises(SettingError, match="use stop"):
        loop([], on_divergence="rollback")


def judged(losses, validation=(), **updates):
    judge, names = Judge(), []
    if updates:
        judge.updates.add(4, {"lr": 1e-5, "weight_norm": 1.0, "is_comparable": True} | updates)
    for step, loss in enumerate(losses, start=1):
        judge.add_step(step, {"loss": loss}, 1.0, has_incident=False)
        judge.load_state_dict(json.loads(json.dumps(judge.state_dict())))
        names.append(judge.verdict().name)
    for step, loss in enumerate(validation, start=1):
        judge.add_validation_loss(step, loss)
    return judge.verdict(), names


@pytest.mark.parametrize("seed", range(5))
def test_a_noisy_loss_has_stalled_only_if_the_weights_stand_still_and_is_told_once(seed):
    rng = random.Random(seed)
    flat = [1.0] * 8 + [rng.lognormvariate(0, 0.25) for _ in range(292)]
    slow = [loss * (1 - step / 1500) for step, loss in enumerate(flat)]
    _, names = judged(slow, update_ratio=1e-4, update_lost_fraction=0.98)
    assert set(names) == {"unknown", "healthy"}
    _, names = judged(flat, update_ratio=1e-7, update_lost_fraction=0.0)
    assert set(names[names.index("stalled") :]) == {"stalled"}


def falling(seed, scale=1.0, noise=0.1, steps=150):
    rng = random.Random(seed)
    return [scale * (1 + 2 * 0.97**t) * rng.lognormvariate(0, noise) for t in range(steps)]


@settings(max_examples=15)
@given(st.integers(0, 999), st.floats(0.01, 100), st.floats(0, 0.3), st.integers(40, 120))
def test_a_lone_spike_is_no_trouble_and_a_lasting_rise_is_at_any_scale(seed, scale, noise, at):
    losses = falling(seed, scale, noise)
    losses[at] *= 30
    assert set(judged(losses)[1]) == {"unknown", "healthy"}
    verdict, _ = judged(losses[:at] + [30 * loss for loss in losses[at:]])
    assert (verdict.name, verdict.cause) == ("diverged", None)
    assert at <= verdict.step <= at + 1


def test_a_run_that_recovers_is_healthy_again():
    losses = falling(0)
    losses[60:70] = [20] * 10
    verdict, names = judged(losses)
    assert (names[69], verdict.name) == ("diverged", "healthy")


def test_a_rising_validation_loss_is_overfitting():
    verdict, _ = judged(falling(0, 0.1), validation=[2.0, 1.0, 1.2, 1.9])
    assert (verdict.name, verdict.step, "overfits" in verdict.cause) == ("diverged", 2, True)


def _troubled_trainers(folder):
    from torchtune_gradnorm.hf import attach

    logs, _ = run_trainer(folder / "nan", {}, max_steps=5, bad={4: math.nan, 5: math.nan})
    lines = []
    trainer = build_trainer(folder / "masked", max_steps=30)
    trainer.train_dataset = parts.samples(300, masked=range(16, 300))
    attach(trainer)
    rising = dict.fromkeys(range(12, 30), 10)
    for work in (
        trainer.train,
        lambda: run_trainer(folder / "stop", {"on_divergence": "stop"}, max_steps=30, bad=rising),
        lambda: attach(build_trainer(folder), on_divergence="rollback"),
    ):
        with pytest.raises(Exception) as raised:
            work()
        lines.append(str(raised.value))
    return logs, lines


def test_a_trainers_trouble_is_not_hidden(tmp_path, check):
    [(logs, (masked, stopped, refused))] = launch(0, _troubled_trainers, tmp_path)
    assert [math.isnan(entry["loss"]) for entry in logs] == [False] * 3 + [True] * 2
    assert math.isnan(read_metrics(tmp_path / "nan")[-1]["loss"])
    assert "no targets" in masked
    assert check(tmp_path / "masked")["verdict"] == "failed"
    assert "diverged, from step 12" in stopped
    assert "only the recipes" in refused


WRECKED = ["optimizer=parts.Wrecking", "dataset.size=320", "epochs=2", "on_divergence=rollback"]


@pytest.mark.parametrize(("ranks", "saves"), [(0, "null"), (2, "25")])
def test_rollback_ends_near_the_unharmed_loss_with_one_history(tmp_path, check, ranks, saves):
    common = [*WRECKED, f"batch_size={4 // max(ranks, 1)}", f"save_every_n_steps={saves}"]
    common += ["run_val_every_n_steps=null"]
    unharmed = demo(tmp_path / "unharmed", *common, "optimizer.at=[]", ranks=ranks)
    run = demo(tmp_path, *common, "optimizer.at=[90]", ranks=ranks)
    assert (run.exit, check(tmp_path)["verdict"]) == (None, "healthy")
    assert run.metrics[-1]["val_loss"] < 1.15 * unharmed.metrics[-1]["val_loss"]
    steps = [row["step"] for row in read_metrics(tmp_path)]
    assert steps == list(range(1, len(steps) + 1))
    assert 145 < len(steps) < 160
    assert [(i.kind, i.step) for i in History.load(tmp_path).incidents] == [("rollback", 91)]
    assert sorted(path.name for path in tmp_path.glob("epoch_*")) == ["epoch_0", "epoch_1"]


def test_rollback_lowers_a_rate_that_keeps_diverging(tmp_path, check):
    run = demo(tmp_path, "optimizer.lr=3", "dataset.size=400", "on_divergence=rollback")
    assert (run.exit, check(tmp_path)["verdict"]) == (None, "healthy")
    assert max(step["lr"] for step in run.metrics) <= 0.01
    assert "with the learning rate lowered to" in run.stderr


def test_rollback_gives_up_after_three_tries(tmp_path, check):
    run = demo(tmp_path, *WRECKED, "optimizer.at=[60,90,120,150]", "save_every_n_steps=10")
    assert "After 3 rollbacks the run has again diverged" in run.exit
    assert [i.kind for i in History.load(tmp_path).incidents].count("rollback") == 3
    assert (check(tmp_path)["verdict"], check(tmp_path)["state"]) == ("diverged", "failed")
