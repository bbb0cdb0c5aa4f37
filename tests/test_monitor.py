import copy
import itertools
import json
import math

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD, Adam, AdamW
from torch.profiler import profile
from torch.utils._python_dispatch import TorchDispatchMode

from torchtune_gradnorm import GradMonitor, Mean, NonFiniteGradientError, SettingError
from torchtune_gradnorm.monitor.options import Options

import oracle
from ranks import on_ranks
from runs import assert_agree, assert_same_weights, stored


def vector(optimizer=SGD, lr=1.0, **options):
    """Two weights, and a function that steps them on a given gradient."""
    model = nn.Linear(2, 1, bias=False)
    nn.init.zeros_(model.weight)
    monitor = GradMonitor(model, optimizer(model.parameters(), lr=lr), **options)

    def step(*gradient):
        model.weight.grad = torch.tensor([gradient], dtype=torch.float32)
        return monitor.step()

    return model.weight, monitor, step


def test_clips_and_reports_plain_numbers():
    weight, _, step = vector(clip_grad_norm=1)
    metrics = step(3, 4)
    assert metrics == {"grad_norm": 5, "clip_factor": 0.2, "skipped_steps": 0}
    assert [type(value) for value in metrics.values()] == [float, float, int]
    assert weight[0].tolist() == pytest.approx([-0.6, -0.8])


def test_zero_gradients_change_nothing():
    weight, _, step = vector(clip_grad_norm=1, log_layer_norms=True, log_optimizer_metrics=True)
    for _ in range(30):
        metrics = step(0, 0)
    assert metrics.pop("clip_factor") == 1
    assert set(metrics.values()) == {0}
    assert not weight.any()


@pytest.mark.parametrize("bad", [math.nan, math.inf, 1e30])
def test_a_bad_step_is_as_if_it_had_not_been(bad):
    weight, _, step = vector(AdamW, clip_grad_norm="inf")
    clean_weight, _, clean_step = vector(AdamW)
    counts = [step(*gradient)["skipped_steps"] for gradient in [(1, 2), (bad, 1), (3, 1)]]
    clean_step(1, 2), clean_step(3, 1)
    assert counts == [0, 1, 1]
    assert torch.equal(weight, clean_weight)


def test_overflowing_squares_are_clipped_exactly():
    weight, _, step = vector(clip_grad_norm=1)
    assert step(3e30, 4e30)["grad_norm"] == pytest.approx(5e30)
    assert weight[0].tolist() == pytest.approx([-0.6, -0.8])


def test_ten_skips_in_a_row_end_the_run():
    _, _, step = vector()
    for gradient in [math.nan] * 9 + [1] + [math.nan] * 9:
        step(gradient, 1)
    with pytest.raises(NonFiniteGradientError, match="10 steps in a row"):
        step(math.nan, 1)


def test_raise_and_ignore():
    weight, _, step = vector(on_nonfinite_grad="raise")
    with pytest.raises(NonFiniteGradientError, match="step 1"):
        step(math.nan, 1)
    assert not weight.any()
    weight, _, step = vector(on_nonfinite_grad="ignore")
    assert step(math.nan, 1)["skipped_steps"] == 0
    assert weight.isnan().any()


def test_largest_norm_between_logs(tmp_path):
    _, _, step = vector(log_every_n_steps=3, output_dir=tmp_path)
    for gradient in (1, 9, 2, 4, 3, 1):
        step(gradient, 0)
    records = stored(tmp_path)
    assert records.steps == [3, 6]
    assert [(m["grad_norm"], m["grad_norm_max"]) for m in records.metrics] == [(2, 9), (1, 4)]


def test_nothing_is_measured_before_it_is_due():
    off = {"on_nonfinite_grad": "ignore", "on_grad_spike": "ignore", "log_every_n_steps": 2}
    _, _, step = vector(log_layer_norms=True, grad_stats_every_n_steps=4, **off)
    found = [step(3, 4) for _ in range(4)]
    assert ["grad_norm" in metrics for metrics in found] == [False, True, False, True]
    assert ["l2_norm/grad/weight" in metrics for metrics in found] == [False, False, False, True]


@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler(fused):
    def run(scaler):
        torch.manual_seed(0)
        model = nn.Linear(4, 3)
        optimizer = AdamW(model.parameters(), fused=fused)
        monitor = GradMonitor(
            model, optimizer, scaler=scaler, clip_grad_norm=1, log_noise_scale=True
        )
        history = []
        for _ in range(3):
            for batch in torch.randn(2, 5, 4):
                scaler.scale(model(batch).square().sum()).backward()
                monitor.add_micro_batch(5)
            history.append(monitor.step())
            scaler.update()
            optimizer.zero_grad()
        return history, model.state_dict()

    scaled, plain = (run(torch.amp.GradScaler("cpu", 1024.0, enabled=on)) for on in (True, False))
    assert_agree(scaled[0], plain[0])
    assert_same_weights(scaled[1], plain[1])


def test_a_scaler_may_overflow_many_times_while_it_finds_its_scale():
    model, scaler = nn.Linear(1, 1), torch.amp.GradScaler("cpu", 2.0**120)
    monitor = GradMonitor(model, SGD(model.parameters(), lr=0), scaler=scaler)
    for _ in range(20):
        model.zero_grad()
        scaler.scale(model(torch.ones(1)).sum() * 2**22).backward()
        metrics = monitor.step()
        scaler.update()
    assert metrics == {"grad_norm": pytest.approx(2**22.5), "skipped_steps": 15}


def test_fused_clipping_makes_no_pass_of_its_own_and_leaves_no_scale_behind():
    weight, _, step = vector(lambda p, lr: AdamW(p, lr, eps=1, fused=True), clip_grad_norm=1)
    expected, _, unfused_step = vector(lambda p, lr: AdamW(p, lr, eps=1), clip_grad_norm=1)
    for gradient in [(3, 4), (0.1, 0.2)]:
        with profile() as calls:
            step(*gradient)
        unfused_step(*gradient)
        assert "aten::_foreach_mul_" not in [event.name for event in calls.events()]
    torch.testing.assert_close(weight, expected)


class Odd(nn.Module):
    """Tied, frozen and unused parameters, and sizes that divide by no rank count."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(7, 6), nn.Linear(6, 7, bias=False)
        self.head.weight = self.embedding.weight
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(6, 10), nn.Tanh(), nn.Linear(10, 6)) for _ in range(2)
        )
        self.gain, self.unused = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(3))
        self.frozen = nn.Parameter(torch.ones(6), requires_grad=False)

    def forward(self, tokens):
        x = self.embedding(tokens) * self.frozen
        for layer in self.layers:
            x = x + layer(x)
        return (self.head(x) * self.gain).logsumexp(-1).sum()


GROUPS = [torch.tensor(group) for group in ([1], [2, 3, 4], [5, 6, 0, 1, 1], [3, 3])]
ALL_METRICS = {"log_layer_norms": True, "log_optimizer_metrics": True, "log_noise_scale": True}


def _parallel(model, kind):
    size = dist.get_world_size()
    if kind == "ddp":
        return DistributedDataParallel(model, find_unused_parameters=True), size
    if "tp" in kind:
        mesh = init_device_mesh("cpu", (size // 2, 2), mesh_dim_names=("dp", "tp"))
        plan = {"layers.*.0": ColwiseParallel(), "layers.*.2": RowwiseParallel()}
        parallelize_module(model, mesh["tp"], plan)
        mesh, size = mesh["dp"], size // 2
    else:
        shape, names = ((2, 2), ("copy", "shard")) if kind == "hsdp" else ((size,), None)
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
    if "fsdp" in kind or kind == "hsdp":
        for number in range(2):
            model.layers[number] = checkpoint_wrapper(model.layers[number])
            if "compiled" in kind:
                model.layers[number].compile(backend="aot_eager")
            fully_shard(model.layers[number], mesh=mesh)
        fully_shard(model, mesh=mesh)
    return model, size


def _one_parallel_step(kinds):
    results = {}
    for kind in kinds:
        torch.manual_seed(0)
        model, ranks = _parallel(Odd(), kind)
        optimizer = AdamW(model.parameters(), lr=0.1, eps=1e-3, foreach=False)
        monitor = GradMonitor(model, optimizer, clip_grad_norm=0.5, **ALL_METRICS)
        total, own = 0, GROUPS[dist.get_rank() * ranks // dist.get_world_size() :: ranks]
        for tokens in own:
            loss = model(tokens)
            (loss * ranks / 11).backward()
            monitor.add_micro_batch(len(tokens))
            total += loss.detach()
        with profile() as calls:
            results[kind] = monitor.step({"loss": Mean(total, sum(map(len, own)))})
        assert sum(event.name.startswith(("c10d::", "_c10d")) for event in calls.events()) <= 2
    return results


@pytest.mark.parametrize(
    ("ranks", "kinds"),
    [(1, ["ddp"]), (2, ["ddp", "fsdp", "fsdp compiled", "tp"]), (4, ["fsdp", "hsdp", "fsdp tp"])],
)
def test_every_metric_under_every_parallelism(ranks, kinds):
    model = Odd().double()
    trained = {n: p for n, p in model.named_parameters() if n not in ("frozen", "unused")}
    groups = [torch.autograd.grad(model(tokens), [*trained.values()]) for tokens in GROUPS]
    flat = [torch.cat([gradient.flatten() for gradient in group]) for group in groups]
    expected = oracle.noise_terms(flat, [len(tokens) for tokens in GROUPS])
    loss = sum(model(tokens) for tokens in GROUPS) / 11
    loss.backward()
    gradients = {name: parameter.grad for name, parameter in trained.items()}
    expected |= oracle.gradient_metrics(gradients | {"unused": torch.zeros(3)})
    expected |= {"loss": loss.item(), "clip_factor": 0.5 / expected["grad_norm"]}
    for gradient in gradients.values():
        gradient *= expected["clip_factor"]
    expected |= _real_changes(model, AdamW(model.parameters(), lr=0.1, eps=1e-3))

    results = on_ranks(ranks, _one_parallel_step, kinds)
    assert all(result == results[0] for result in results)
    for metrics in results[0].values():
        assert_agree([metrics], [expected])
        assert not [key for key in metrics if "frozen" in key or "head" in key or "wrapped" in key]


def _real_changes(model, optimizer):
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    before = copy.deepcopy(trained)
    optimizer.step()
    metrics = {}
    for name, parameter in trained.items():
        change = oracle.norm(parameter.double() - before[name].double())
        metrics[f"l2_norm/param/{name}"] = oracle.norm(parameter)
        metrics[f"l2_norm/update/{name}"] = change
        metrics[f"update_ratio/{name}"] = change / oracle.norm(parameter)
    return metrics


def _one_rank_goes_bad():
    results = []
    for kind in ("ddp", "fsdp"):
        model, _ = _parallel(Odd(), kind)
        monitor = GradMonitor(model, AdamW(model.parameters(), fused=True))
        model(GROUPS[1]).backward()
        pieces = [p.to_local() if kind == "fsdp" else p for p in model.parameters()]
        before = [piece.detach().clone() for piece in pieces]
        if dist.get_rank() == 1:
            gradient = [*model.parameters()][-1].grad
            (gradient.to_local() if kind == "fsdp" else gradient).detach().fill_(math.inf)
        metrics = monitor.step({"reward": Mean(1 + 2 * dist.get_rank(), 1)})
        unchanged = all(map(torch.equal, pieces, before))
        results.append((metrics["skipped_steps"], metrics["reward"], unchanged))
    return results


def test_all_ranks_skip_when_one_has_a_bad_gradient():
    assert on_ranks(2, _one_rank_goes_bad) == [[(1, 2, True)] * 2] * 2


def _means_in_own_order():
    _, monitor, _ = vector()
    names = ["a", "b", "c"][:: 1 if dist.get_rank() else -1]
    return monitor.step({name: Mean(ord(name), 1) for name in names})


def test_each_mean_keeps_its_value_whatever_order_a_rank_names_them_in():
    for metrics in on_ranks(2, _means_in_own_order):
        assert [metrics[name] for name in "abc"] == [97, 98, 99]


OPTIMIZERS = {
    "AdamW": lambda groups: AdamW(groups),
    "fused AdamW": lambda groups: AdamW(groups, fused=True),
    "Adam with L2": lambda groups: Adam(groups, betas=(0.8, 0.9)),
    "AMSGrad ascent": lambda groups: AdamW(groups, amsgrad=True, maximize=True),
    "SGD": lambda groups: SGD(groups),
    "SGD ascent": lambda groups: SGD(groups, maximize=True),
    "SGD with momentum": lambda groups: SGD(groups, momentum=0.9, dampening=0.1),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_update_is_the_real_change_in_each_group(name, either_path):
    def build(model):
        first = {"params": [model.weight], "lr": 0.1, "weight_decay": 0.5}
        return OPTIMIZERS[name]([first, {"params": [model.bias], "lr": 0.01, "weight_decay": 0}])

    model = nn.Linear(1100, 1000)
    twin = copy.deepcopy(model).double()
    monitor = GradMonitor(model, build(model), log_optimizer_metrics=True)
    twin_optimizer = build(twin)
    for scale in (1, 0.1, 3):
        for parameter, other in zip(model.parameters(), twin.parameters(), strict=True):
            parameter.grad = torch.randn_like(parameter) * scale
            other.grad = parameter.grad.double()
        expected, metrics = _real_changes(twin, twin_optimizer), monitor.step()
        for key in ("exp_avg", "momentum_buffer"):
            if (moment := twin_optimizer.state[twin.bias].get(key)) is not None:
                expected["l2_norm/moment/bias"] = oracle.norm(moment)
        assert_agree([metrics], [expected])


@given(
    shapes=st.lists(st.sampled_from([(), (0,), (3,), (3, 2), (2, 3, 2)]), min_size=1, max_size=8),
    used=st.lists(st.lists(st.booleans(), min_size=8, max_size=8), min_size=1, max_size=3),
    name=st.sampled_from(list(OPTIMIZERS)),
)
def test_updates_of_any_shapes_that_step_at_any_times(either_path, shapes, used, name):
    model = nn.ParameterList(torch.randn(shape) for shape in shapes)
    twin = copy.deepcopy(model).double()
    optimizer, twin_optimizer = (
        OPTIMIZERS[name]([{"params": p, "lr": 0.1 / (n + 1)} for n, p in enumerate(groups) if p])
        for groups in ((list(m)[::2], list(m)[1::2]) for m in (model, twin))
    )
    monitor = GradMonitor(model, optimizer, log_optimizer_metrics=True)
    for step in used:
        for parameter, other, is_used in zip(model, twin, step, strict=False):
            parameter.grad = torch.randn_like(parameter) if is_used else None
            other.grad = parameter.grad.double() if is_used else None
        before = copy.deepcopy(twin)
        twin_optimizer.step()
        changes = {f"l2_norm/update/{n}": oracle.norm(p - before[n]) for n, p in enumerate(twin)}
        weights = {f"l2_norm/param/{n}": oracle.norm(p) for n, p in enumerate(twin)}
        assert_agree([monitor.step()], [changes | weights], absolute=1e-6)


def test_updates_of_a_weight_that_is_read_in_blocks(either_path):
    model = nn.ParameterList([torch.randn(3, 1_500_001)])
    model[0].grad = torch.randn_like(model[0])
    before = model[0].detach().double()
    metrics = GradMonitor(model, AdamW(model.parameters(), 0.1), log_optimizer_metrics=True).step()
    assert metrics["l2_norm/update/0"] == pytest.approx(oracle.norm(model[0] - before), rel=1e-5)


class Launches(TorchDispatchMode):
    """Counts the operations that would each launch a kernel on a GPU."""

    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.count += not operation.is_view and operation.namespace == "aten"
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize("either_path", ["torch alone"], indirect=True)
def test_small_tensors_share_their_launches_and_a_hook_makes_one(either_path):
    def launches(tensors, **options):
        model = nn.ParameterList(torch.randn(8, 64) for _ in range(tensors))
        monitor = GradMonitor(model, AdamW(model.parameters(), fused=True), **options)
        for _ in range(2):  # The first step also makes the optimizer's state.
            with Launches() as counted:
                for _ in range(2):
                    monitor.add_micro_batch(1)
                    sum(parameter.sum() for parameter in model).backward()
                monitor.step()
        return counted.count

    def for_each_tensor(**options):
        return (launches(40, **options) - launches(20, **options)) / 20

    plain = for_each_tensor()
    assert for_each_tensor(log_layer_norms=True, log_optimizer_metrics=True) == plain
    assert for_each_tensor(log_noise_scale=True) == plain + 2  # One for each micro-batch.


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("dtype", "lr"), [(torch.bfloat16, 2e-5), (torch.float32, 5e-10)])
def test_lost_fraction_is_the_share_of_weights_that_did_not_move(fused, dtype, lr, either_path):
    model = nn.Linear(1000, 300, bias=False, dtype=dtype)
    monitor = GradMonitor(
        model, AdamW(model.parameters(), lr, fused=fused), log_optimizer_metrics=True
    )
    for _ in range(3):
        before, model.weight.grad = model.weight.clone(), torch.randn_like(model.weight)
        lost = monitor.step()["update_lost_fraction"]
        assert 0.3 < lost < 0.99
        assert lost == pytest.approx(float((model.weight == before).double().mean()), abs=2e-3)


def test_other_optimizers_leave_out_what_is_not_exact(caplog):
    from torchao.optim import AdamW8bit

    for optimizer in (torch.optim.RMSprop, AdamW8bit):
        caplog.clear()
        with torch.compiler.set_stance("force_eager"):
            weight, _, step = vector(optimizer, log_optimizer_metrics=True)
            step(1, 2)
            metrics = step(3, 4)
        assert [key for key in metrics if "/" in key] == ["l2_norm/param/weight"]
        assert metrics["l2_norm/param/weight"] == pytest.approx(oracle.norm(weight))
        [line] = [r.message for r in caplog.records if r.name.startswith("torchtune_gradnorm")]
        assert optimizer.__name__ in line


def test_blocks_pool_their_parameters_and_follow_unfreezing():
    model = Odd()
    monitor = GradMonitor(
        torch.compile(model, backend="eager"),
        SGD(model.parameters(), lr=0),
        log_layer_norms=True,
        grad_stats_by="block",
    )
    model.frozen.requires_grad_()
    model(GROUPS[2]).backward()
    blocks = {
        "embedding": model.embedding,
        "layers.0": model.layers[0],
        "layers.1": model.layers[1],
    }
    gradients = {
        n: torch.cat([p.grad.flatten() for p in m.parameters()]) for n, m in blocks.items()
    }
    gradients |= {"gain": model.gain.grad, "frozen": model.frozen.grad, "unused": torch.zeros(3)}
    expected = oracle.gradient_metrics(gradients) | {"skipped_steps": 0}
    assert monitor.step() == pytest.approx(expected)


def test_state_is_plain_and_a_restored_monitor_continues_its_records(tmp_path):
    norms = [1 + 0.1 * (i % 3) for i in range(30)] + [math.nan, 50, 1]
    options = {"on_grad_spike": "skip", "output_dir": tmp_path}
    _, monitor, step = vector(**options)
    expected = [step(norm, 0) for norm in norms[:25]]
    state = json.loads(json.dumps(monitor.state_dict()))
    expected += [step(norm, 0) for norm in norms[25:]]
    [file] = tmp_path.glob("gradnorm/*.jsonl")
    file.write_text(file.read_text() + '{"format":1,"ty')

    _, monitor, step = vector(**options)
    monitor.load_state_dict(state)
    for norm in norms[25:]:
        step(norm, 0)
    assert stored(tmp_path).steps == list(range(1, 34))
    assert stored(tmp_path).metrics[-1] == expected[-1] == {"grad_norm": 1, "skipped_steps": 2}
    vector(**options)[2](1, 1)
    assert len(list(tmp_path.glob("gradnorm/*.jsonl"))) == 2


@given(st.floats(min_value=1e-30, max_value=1e30), st.sampled_from(["{!r}", "{:.17e}", " {!r} "]))
def test_a_limit_is_the_same_however_it_is_typed(limit, spelling):
    assert Options(clip_grad_norm=spelling.format(limit)).clip_grad_norm == limit


@pytest.mark.parametrize(
    ("keyword", "message"),
    [("max_grad_norm", "use clip_grad_norm"), ("log_layernorms", "use log_layer_norms")],
)
def test_a_wrong_keyword_is_refused_with_the_right_one(keyword, message):
    with pytest.raises(SettingError, match=message):
        vector(**{keyword: 1})


def test_a_scaler_is_refused_where_it_cannot_check_the_step():
    with pytest.raises(SettingError, match=r"optimizer_in_bwd=True: .* scaler"):
        vector(scaler=torch.amp.GradScaler("cpu"), optimizer_in_bwd=True)


def test_a_discarded_monitor_takes_its_hooks_along():
    model = nn.Linear(2, 1)
    optimizer = SGD(model.parameters())
    monitor = GradMonitor(model, optimizer, log_noise_scale=True, optimizer_in_bwd=True)
    hooks = model.weight._backward_hooks, optimizer._optimizer_step_pre_hooks
    assert all(hooks)
    del monitor
    assert not any(hooks)


@pytest.mark.parametrize(("dtype", "rows"), [(torch.bfloat16, 4096), (torch.float64, 1024)])
def test_all_metrics_need_under_64_mib_of_temporaries(either_path, dtype, rows):
    model = nn.Linear(8192, rows, bias=False, dtype=dtype)  # No whole copy fits.
    optimizer = AdamW(model.parameters(), fused=True)
    monitor = GradMonitor(model, optimizer, log_layer_norms=True, log_optimizer_metrics=True)
    model.weight.grad = torch.ones_like(model.weight)
    monitor.step()
    with profile(profile_memory=True) as memory:
        monitor.step()
    events = [e for e in memory.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    assert 0 < max(itertools.accumulate(changes)) < 64 << 20
