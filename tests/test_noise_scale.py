import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import SGD
from torch.utils.checkpoint import checkpoint

from torchtune_gradnorm import GradMonitor, SettingError
from torchtune_gradnorm.monitor.noise_scale import GroupSums, NoiseScale

import oracle
import parts
from runs import EVERYTHING, assert_agree, assert_same_weights, attempt, data, saved_weights, train
from runs import start_weights as llama_weights


def estimate(steps):
    """The last metrics, from each step's summed gradients (a row a group) and counts."""
    noise = NoiseScale()
    for sums, counts in steps:
        n = counts.sum()
        groups = GroupSums(((sums / n) ** 2).sum(), len(counts), n, counts @ counts, n, n, 1)
        noise.observe(groups, np.linalg.norm(sums.sum(0)) / n)
    return noise.metrics()


def gaussian_steps(rng, steps, unequal, mean=1.0):
    """Each token's gradient is N(mean, 50) in 20 dimensions: a noise scale of 50 / mean^2."""
    for _ in range(steps):
        counts = np.ceil(rng.lognormal(3, 0.8, size=4)) if unequal else np.full(4, 25.0)
        yield rng.normal(mean * counts[:, None], np.sqrt(50 * counts[:, None]), (4, 20)), counts


@pytest.mark.parametrize("unequal", [False, True])
def test_analytic_answer_through_the_monitor(unequal):
    model = nn.Linear(20, 1, bias=False)
    monitor = GradMonitor(model, SGD(model.parameters(), lr=0), log_noise_scale=True)
    for sums, counts in gaussian_steps(np.random.default_rng(0), 2000, unequal):
        for summed, count in zip(sums, counts, strict=True):
            (model(torch.tensor(summed).float()).sum() / counts.sum()).backward()
            monitor.add_micro_batch(count, samples=count / 10)
        metrics = monitor.step()
        model.zero_grad()
    expected = {"tokens": 50, "samples": 5, "grad_sq": 20, "trace": 1000}
    assert_agree([metrics], [{f"noise_scale/{k}": v for k, v in expected.items()}], rel=0.05)


def test_equal_groups_give_the_papers_formula():
    [(sums, counts)] = gaussian_steps(np.random.default_rng(0), 1, unequal=False)
    small, big = ((sums / 25) ** 2).sum(1).mean(), ((sums.sum(0) / 100) ** 2).sum()
    paper = {
        "noise_scale/grad_sq": (100 * big - 25 * small) / (100 - 25),
        "noise_scale/trace": (small - big) / (1 / 25 - 1 / 100),
    }
    assert estimate([(sums, counts)]) == pytest.approx(paper, rel=1e-12)


@pytest.mark.parametrize("unequal", [False, True])
def test_truth_lies_within_two_stated_errors(unequal):
    rng = np.random.default_rng(0)
    results = [estimate(gaussian_steps(rng, 100, unequal)) for _ in range(400)]
    covered = [
        abs(50 / m["noise_scale/tokens"] - 1) < 2 * m["noise_scale/rel_error"] for m in results
    ]
    assert 0.92 <= np.mean(covered) <= 0.98


def test_pure_noise_seldom_gives_a_scale_and_never_a_negative_one():
    rng = np.random.default_rng(0)
    results = [estimate(gaussian_steps(rng, 60, True, mean=0)) for _ in range(100)]
    scales = [m["noise_scale/tokens"] for m in results if "noise_scale/tokens" in m]
    assert len(scales) <= 5
    assert all(scale > 0 for scale in scales)


@pytest.mark.parametrize("unequal", [False, True])
def test_small_llama_against_per_sequence_gradients(unequal):
    model, rng = oracle.Llama(llama_weights()), np.random.default_rng(0)
    lengths = np.clip(rng.lognormal(2.5, 0.6, 150), 3, 80) if unequal else np.full(150, 14)
    gradients, counts = [], lengths.astype(int) - 1.0
    for length in lengths.astype(int):
        tokens = np.minimum(rng.zipf(1.3, length), 130).tolist()
        loss, _ = oracle.supervised(model, {"tokens": tokens, "labels": tokens})["loss"]
        gradient = torch.autograd.grad(loss, [*model.trained.values()])
        gradients.append(torch.cat([g.flatten() for g in gradient]).numpy())
    gradients = np.linalg.qr(np.array(gradients).T, mode="r").T  # The same inner products.
    mean = gradients.sum(0) / counts.sum()
    truth = ((gradients - counts[:, None] * mean) ** 2).sum() / counts.sum() / (mean @ mean)

    draws = rng.integers(150, size=(4000, 4, 2))
    metrics = estimate((gradients[d].sum(1), counts[d].sum(1)) for d in draws)
    assert metrics["noise_scale/tokens"] == pytest.approx(truth, rel=0.05)


def test_missing_counts_and_double_firing_are_refused():
    model = nn.Linear(2, 2)
    monitor = GradMonitor(model, SGD(model.parameters()), log_noise_scale=True)
    model(torch.ones(2)).sum().backward()
    with pytest.raises(SettingError, match="add_micro_batch"):
        monitor.step()
    for _ in range(2):
        hidden = checkpoint(model, torch.ones(2, requires_grad=True), use_reentrant=True)
        model(hidden).sum().backward()
        monitor.add_micro_batch(1)
    with pytest.raises(SettingError, match="use_reentrant=False"):
        monitor.step()


def test_same_groups_give_the_same_value_on_any_ranks(tmp_path):
    common = {"dataset": data(96), "batch_size": 2, "log_noise_scale": True, "clip_grad_norm": 0.1}
    runs = [
        train(tmp_path / str(n), ranks=n, gradient_accumulation_steps=4 // max(n, 1), **common)
        for n in (0, 2, 4)
    ]
    model, gradients, counts = oracle.Llama(llama_weights()), [], []
    for start in range(0, 8, 2):
        losses = [oracle.supervised(model, s)["loss"] for s in parts.samples(8)[start : start + 2]]
        gradient = torch.autograd.grad(sum(s for s, _ in losses), [*model.trained.values()])
        gradients.append(torch.cat([g.flatten() for g in gradient]))
        counts.append(sum(count for _, count in losses))
    for run in runs:
        assert_agree(run.metrics[:1], [oracle.noise_terms(gradients, counts)], rel=1e-4)
        assert_agree(run.metrics, runs[0].metrics, rel=1e-3)
        assert "noise_scale/rel_error" in run.metrics[-1]


@pytest.mark.parametrize(
    ("ranks", "accumulation", "tolerance"), [(2, 1, 0), (0, 2, 0), (0, 1, 1e-6)]
)
def test_measuring_changes_no_weight(tmp_path, ranks, accumulation, tolerance):
    common = {"ranks": ranks, "gradient_accumulation_steps": accumulation, "batch_size": 3}
    off = {"log_grad_norm": False, "on_grad_spike": "ignore", "on_nonfinite_grad": "ignore"}
    on = train(tmp_path / "on", log_noise_scale=True, **EVERYTHING, **common)
    train(tmp_path / "off", **off, **common)
    assert all("noise_scale/trace" in metrics for metrics in on.metrics)
    assert_same_weights(saved_weights(tmp_path / "on"), saved_weights(tmp_path / "off"), tolerance)


@pytest.mark.parametrize("factor", [1000.0, float("nan")])
def test_skipped_steps_stay_out(factor):
    def last_metrics(factors):
        model = nn.Linear(20, 1, bias=False)
        monitor = GradMonitor(
            model, SGD(model.parameters(), lr=0), log_noise_scale=True, on_grad_spike="skip"
        )
        steps = list(gaussian_steps(np.random.default_rng(0), 30, unequal=True))
        for number, scale in factors:
            sums, counts = steps[number]
            for summed, count in zip(sums * scale, counts, strict=True):
                (model(torch.tensor(summed).float()).sum() / counts.sum()).backward()
                monitor.add_micro_batch(count)
            monitor.step()
            model.zero_grad()
        return monitor.metrics

    clean = [(number, 1) for number in range(30)]
    troubled = last_metrics([*clean[:25], (0, factor), *clean[25:]])
    assert troubled == last_metrics(clean) | {"skipped_steps": 1}


@pytest.mark.parametrize(
    ("change", "fix"),
    [({"batch_size": 1}, "batch_size=2"), ({"optimizer_in_bwd": True}, "optimizer_in_bwd=False")],
)
def test_one_group_that_cannot_be_split_is_refused(tmp_path, change, fix):
    assert fix in attempt(tmp_path, log_noise_scale=True, **change).exit
