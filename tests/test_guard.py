import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from test_monitor import vector

from torchtune_gradnorm.monitor.spikes import SpikeDetector
from torchtune_gradnorm.records.incident import Incident

from runs import ROOT, TIED, assert_same_weights, data, saved_weights, train

POISONED = {"_component_": "parts.PoisonedLoss"}


def spikes(norms):
    detector = SpikeDetector()
    return [step for step, norm in enumerate(norms) if detector.observe(norm)]


def scatter(count, seed=0, deviation=0.25):
    return np.random.default_rng(seed).lognormal(0, deviation, count)


@given(st.integers(0, 100), st.floats(1e-12, 1e12), st.sets(st.integers(50, 199), max_size=4))
def test_finds_just_the_planted_spikes_at_any_scale(seed, scale, planted):
    norms = scatter(200, seed) * scale
    norms[list(planted)] = 10 * scale
    assert spikes(norms) == sorted(planted)


def test_a_huge_spike_does_not_hide_the_next():
    norms = scatter(100)
    norms[[60, 62]] = 1e6, 10
    assert spikes(norms) == [60, 62]


def test_follows_the_early_fall():
    norms = scatter(300) * 100 / np.arange(1, 301)
    norms[200] *= 10
    assert spikes(norms) == [200]


def test_accepts_a_lasting_change_of_level():
    norms = scatter(200) * np.repeat([1, 30], 100)
    norms[150] *= 10
    assert spikes(norms) == [100, 101, 102, 103, 104, 150]


@pytest.mark.parametrize("deviation", [0.1, 0.4, 1.0])
def test_under_one_false_alarm_in_a_thousand(deviation):
    assert len(spikes(scatter(20_000, deviation=deviation))) < 20


@pytest.mark.parametrize(
    ("action", "moved", "lines"),
    [("warn", 50, 1), ("clip", 2, 1), ("skip", 0, 1), ("ignore", 50, 0)],
)
def test_each_action(action, moved, lines, caplog):
    weight, _, step = vector(on_grad_spike=action)
    for _ in range(30):
        step(2, 0)
    assert step(0, 50)["grad_norm"] == 50
    assert -weight[0, 1].item() == pytest.approx(moved)
    assert sum("25.0 times its baseline of 2" in line for line in caplog.messages) == lines


def test_an_incidents_line_holds_no_terminal_escape():
    culprit = {"index": 1, "text": "\x1b[2J\n\x9b\u202e"}
    incident = Incident(
        step=1, kind="nonfinite", action="skip", norm=None, baseline=None,
        parameters={"\x1b]0;x\x07": None}, culprit=culprit,
    )  # fmt: skip
    assert incident.describe().isprintable()


@pytest.mark.parametrize(("ranks", "packed"), [(0, False), (2, False), (2, True)])
def test_names_the_corrupted_samples_of_the_demo(tmp_path, ranks, packed):
    planted = [1000, 1101, 1255]
    overrides = [f"output_dir={tmp_path}", "dataset.size=1280", f"dataset.corrupted={planted}"]
    overrides += ["shuffle=False", f"dataset.packed={packed}", "tokenizer.max_seq_len=200"]
    overrides += [f"batch_size={(4 if packed else 8) // max(ranks, 1)}", "dataset_val=null"]
    overrides += ["run_val_every_n_steps=null", "log_noise_scale=False"]
    run = train(tmp_path, ranks=ranks, config="gradnorm/demo", overrides=overrides)
    assert [incident["culprit"]["index"] for incident in run.incidents] == planted
    assert run.metrics[-1]["loss"] < run.metrics[0]["loss"] / 4
    for incident in run.incidents:
        culprit = incident["culprit"]
        assert culprit["text"][20:40] in {symbol * 20 for symbol in "#%=@~^"}
        assert np.shape(incident["samples"])[:2] == (max(ranks, 1), 1)
        assert culprit.get("pack", culprit["index"]) in np.ravel(incident["samples"])
        assert f"Sample {culprit['index']} " in run.stderr


def test_a_replay_leaves_the_run_as_it_would_have_been(tmp_path):
    common = {"ranks": 2, "batch_size": 3, "loss": POISONED, "model": TIED | {"attn_dropout": 0.3}}
    common |= {"dataset": data(24, poisoned=[10]), "log_noise_scale": True}
    recipe = tmp_path / "without_replays.py"
    recipe.write_text(
        "import runpy, torchtune_gradnorm.monitor.origin as origin\n"
        "origin.FREE_REPLAYS = 0\n"
        f"runpy.run_path({str(ROOT / 'recipes/full_finetune.py')!r}, run_name='__main__')"
    )
    replayed, plain = train(tmp_path / "a", **common), train(tmp_path / "b", str(recipe), **common)
    assert [replayed.incidents[0]["replay"], plain.incidents[0]["replay"]] == [
        "culprit",
        "over_budget",
    ]
    assert replayed.incidents[0]["culprit"]["index"] == 10
    assert replayed.incidents[0]["samples"] == [[[6, 7, 8]], [[9, 10, 11]]]
    assert replayed.metrics[-1]["noise_scale/trace"] == plain.metrics[-1]["noise_scale/trace"]
    assert_same_weights(saved_weights(tmp_path / "a"), saved_weights(tmp_path / "b"))


def test_two_bad_samples_blame_neither_alone(tmp_path):
    loss = POISONED | {"factor": math.inf}
    [incident] = train(tmp_path, dataset=data(8, poisoned=[4, 7]), loss=loss).incidents
    assert (incident["kind"], incident["replay"], incident["culprit"]) == (
        "nonfinite",
        "no_culprit",
        None,
    )
    assert next(iter(incident["parameters"])) == "norm.scale"
