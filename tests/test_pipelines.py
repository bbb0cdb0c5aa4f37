"""`torch.distributed.pipelining` and expert parallelism on gloo ranks, against float64."""

import contextlib
import itertools
import math
import os
from collections import OrderedDict
from functools import cache, partial
from unittest import mock

import pytest
import staged
import torch
import torch.distributed as dist
from staged import LIMIT, MICRO_BATCHES, OPTIONS, STEPS, expert_model
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from torchtune_gradnorm import GradMonitor, Mean, SettingError, clip_grad_norm_, get_total_norm
from torchtune_gradnorm.monitor.reduce import ranks as collectives

from ranks import on_ranks
from runs import assert_agree, stored

CPU = torch.device("cpu")
NO_NOISE = {"log_noise_scale": False}


@cache
def mesh_of(stages, data=1, tensor=1):
    """Ranks that are left over train a separate model."""
    shape = dist.get_world_size() // (stages * data * tensor), stages, data, tensor
    return init_device_mesh("cpu", shape, mesh_dim_names=("model", "pp", "dp", "tp"))


@contextlib.contextmanager
def counted_collectives():
    """The bytes of each all-reduce of ours, and None for each gathering."""
    sizes = []

    def all_reduce(tensor, *args, **keywords):
        sizes.append(tensor.nbytes)
        dist.all_reduce(tensor, *args, **keywords)

    def all_gather_object(*args, **keywords):
        sizes.append(None)
        dist.all_gather_object(*args, **keywords)

    ours = vars(dist) | {"all_reduce": all_reduce, "all_gather_object": all_gather_object}
    with mock.patch.object(collectives, "dist", type("Counted", (), ours)):
        yield sizes


class Pipeline:
    """`cuts` are the first layers of the stages after the first."""

    def __init__(
        self, schedule="Schedule1F1B", cuts=(2,), *, ranks=2, data=1, tensor=1, tied=False,
        scale_grads=False, renumbered=False, frozen=0, ddp=False,
    ):  # fmt: skip
        self.mesh = mesh = mesh_of(ranks, data, tensor)
        self.group, self.data, self.tied = mesh.get_group("pp"), data, tied
        self.layers = layers = staged.layers()
        if tied:
            layers[-1].weight.data.copy_(layers[0].weight)
        for layer in layers[:frozen]:
            layer.requires_grad_(False)
        spans = list(itertools.pairwise([0, *cuts, len(layers)]))
        numbers = range(self.group.rank(), len(spans), ranks)
        if "ZBV" in schedule:
            numbers = self.group.rank(), len(spans) - 1 - self.group.rank()
        self.modules, self.stages = [], []
        for number in numbers:
            start, stop = spans[number]
            named = {str(n - start * renumbered): layers[n] for n in range(start, stop)}
            self.modules.append(module := self._spread(nn.Sequential(OrderedDict(named)), ddp))
            self.stages.append(
                pipelining.PipelineStage(module, number, len(spans), CPU, group=self.group)
            )
        self.is_first, self.is_last = 0 in numbers, len(spans) - 1 in numbers
        self.parameters = [p for m in self.modules for p in m.parameters() if p.requires_grad]
        total = sum(staged.targets(staged.batch(0, replica)[1]) for replica in range(data))
        self.loss_scale = data / total * (MICRO_BATCHES if scale_grads else 1)
        self.schedule = getattr(pipelining, schedule)(
            self.stages if len(numbers) > 1 else self.stages[0],
            MICRO_BATCHES,
            lambda logits, labels: staged.summed_loss(logits, labels) * self.loss_scale,
            scale_grads=scale_grads,
        )
        self.groups = {"pipeline_group": self.group}
        if mesh["model"].size() > 1:
            self.groups["process_group"] = self.group

    def _spread(self, module, ddp):
        for block in module if self.mesh["tp"].size() > 1 else ():
            if isinstance(block, staged.Block):
                plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
                parallelize_module(block, self.mesh["tp"], plan)
        if ddp:
            return nn.parallel.DistributedDataParallel(
                module, process_group=self.mesh.get_group("dp")
            )
        return fully_shard(module, mesh=self.mesh["dp"]) if self.data > 1 else module

    def backward(self, step):
        """The loss and each micro-batch's targets, which the last stage alone knows."""
        (tokens, labels), losses = staged.batch(step, self.mesh.get_local_rank("dp")), []
        ending = {"target": labels, "losses": losses} if self.is_last else {}
        self.schedule.step(*[tokens] * self.is_first, **ending)
        if self.tied:
            gradient = self.layers[-self.is_last].weight.grad
            dist.all_reduce(getattr(gradient, "_local_tensor", gradient), group=self.group)
        if not self.is_last:
            return {}, []
        counts = [staged.targets(part) for part in labels.chunk(MICRO_BATCHES)]
        return {"loss": Mean(sum(losses) / self.loss_scale, sum(counts))}, counts


def monitored(*layout, options=None, as_stages=False, nan_at=None, steps=STEPS, **keywords):
    pipeline, history = Pipeline(*layout, **keywords), []
    optimizers = [staged.adamw(pipeline.parameters)] if pipeline.parameters else []
    model = pipeline.stages if as_stages else pipeline.modules
    monitor = GradMonitor(
        model if len(model) > 1 else model[0],
        optimizers,
        clip_grad_norm=LIMIT,
        **pipeline.groups | OPTIONS | (options or {}),
    )
    for step in range(steps):
        means, counts = pipeline.backward(step)
        for count in counts:
            monitor.add_micro_batch(count, staged.SAMPLES)
        if step == nan_at and dist.get_rank() == 1:
            pipeline.parameters[0].grad.view(-1)[0] = math.nan
        with counted_collectives() as sizes:
            metrics = monitor.step(means)
        history.append(metrics | {"collectives": len(sizes), "samples": monitor.result.samples})
        for optimizer in optimizers:
            optimizer.zero_grad()
    return history


def clipped(*layout, **keywords):
    pipeline, history = Pipeline(*layout, **keywords), []
    optimizer, groups = staged.adamw(pipeline.parameters), pipeline.groups
    for step in range(STEPS):
        pipeline.backward(step)
        gradients = [p.grad for p in pipeline.parameters]
        found = {
            "weights": get_total_norm(pipeline.parameters, **groups),
            "largest": get_total_norm(gradients, math.inf, **groups),
            "l2_norm/grad/global": get_total_norm(gradients, **groups),
            "grad_norm": clip_grad_norm_(pipeline.parameters, LIMIT, **groups),
            "after": get_total_norm(gradients, **groups),
        }
        history.append({key: float(value) for key, value in found.items()})
        optimizer.step()
        optimizer.zero_grad()
    return history


def with_experts(kind):
    """Two expert ranks by two replicas of them. All four ranks have batches of their own."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "ep"))
    model, keywords, history = expert_model(), {}, []
    layer = model[2]
    layer.group = mesh.get_group("ep")
    if kind == "plain":
        layer.experts = nn.Parameter(layer.experts.detach().chunk(2)[layer.group.rank()])
        keywords = {"expert_group": layer.group, "experts": layer}
    else:
        layer.experts = nn.Parameter(
            distribute_tensor(layer.experts.detach(), mesh["ep"], [Shard(0)])
        )
    if kind == "sharded again":
        fully_shard(layer, mesh=mesh["dp"])
    optimizer = staged.adamw(model.parameters())
    optimizer.param_groups[0]["foreach"] = False
    options = OPTIONS | ({} if kind == "noise" else NO_NOISE)
    monitor = GradMonitor(model, optimizer, clip_grad_norm=LIMIT, **options | keywords)
    total = sum(staged.targets(staged.batch(0, replica)[1]) for replica in range(4))
    for step in range(STEPS):
        tokens, labels = staged.batch(step, dist.get_rank())
        ((loss := staged.summed_loss(model(tokens), labels)) / total).backward()
        monitor.add_micro_batch(staged.targets(labels))
        for parameter in model.parameters():
            gradient = getattr(parameter.grad, "_local_tensor", parameter.grad)
            if parameter is not layer.experts:
                dist.all_reduce(gradient)
            elif kind == "sharded again":
                gradient *= 2  # FSDP has averaged it.
            else:
                dist.all_reduce(gradient, group=mesh.get_group("dp"))
        alone = float(
            clip_grad_norm_(
                model.parameters(), math.inf, process_group=dist.group.WORLD, **keywords
            )
        )
        history.append(
            monitor.step({"loss": Mean(loss, staged.targets(labels))}) | {"alone": alone}
        )
        optimizer.zero_grad()
    return history


def holding(gradients, weights=None, **keywords):
    model = nn.ParameterDict(
        {n: (weights or {}).get(n, torch.zeros_like(g)) for n, g in gradients.items()}
    )
    for name, gradient in gradients.items():
        model[name].grad = gradient
    if "experts" in keywords:
        keywords["experts"] = [model[name] for name in keywords["experts"]]
    optimizer = torch.optim.SGD(model.parameters(), lr=0, foreach=False)
    return GradMonitor(model, optimizer, **keywords), model


def separate_experts():
    """Of the second expert rank's two, one is idle, and the other has a name of its own."""
    group = mesh_of(2, 2).get_group("dp")
    names = ["first", "own"][: 1 + group.rank()]
    gradients = {"dense": torch.full((4,), 2.0)} | {
        n: torch.full((9,), 1.0 + group.rank()) for n in names
    }
    monitor, model = holding(gradients, expert_group=group, experts=names, log_layer_norms=True)
    if group.rank():
        model["first"].grad = None
    return monitor.step()


def seeded(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def suspects():
    """Norms where the stages' tensors resemble each other. Each gradient has the norm 1."""
    mesh, found = mesh_of(2, 2), {}
    stage, keywords = mesh.get_local_rank("pp"), {"pipeline_group": mesh.get_group("pp")}
    same, own = (nn.functional.normalize(seeded(n, 16), dim=0).view(4, 4) for n in (9, stage))
    layout = mesh["dp"], [Shard(1) if stage else Replicate()]
    for name, (weight, gradient) in {
        "seeded alike": (seeded(5, 4, 4), own),
        "equal gradients": (seeded(stage, 4, 4), same),
        "tied at zero": (torch.zeros(4, 4), same),
        "tied, sharded differently": [
            distribute_tensor(t, *layout) for t in (seeded(5, 4, 4), same)
        ],
    }.items():
        monitor, model = holding({"w": gradient.clone()}, {"w": weight}, **keywords)
        found[name] = monitor.step()["grad_norm"], float(clip_grad_norm_(model["w"], 9, **keywords))

    monitor, model = holding({"w": torch.zeros(4, 4)}, {"w": seeded(stage, 4, 4)}, **keywords)
    monitor.step()
    model["w"].data, model["w"].grad = seeded(5, 4, 4), same
    found["tied later"] = (monitor.step()["grad_norm"],)
    found["ones"] = (float(get_total_norm(nn.Parameter(torch.ones(1, 4)), **keywords)) / 2,)
    found["no tensors on one stage"] = (float(get_total_norm([same] * stage, **keywords)),)
    return found


def scales_after_an_overflow_on_one_stage():
    scaler, gradient = torch.amp.GradScaler("cpu", 8.0), 1.0 if dist.get_rank() else math.inf
    monitor, _ = holding(
        {"w": torch.tensor([gradient])}, scaler=scaler, pipeline_group=dist.group.WORLD
    )
    monitor.step()
    scaler.update()
    return scaler.get_scale()


def carried_bytes():
    """With one slot, these ranks reduce as more than eight to a stage do."""
    found = {}
    for size in (2, 4):
        group = mesh_of(2, 2).get_group("dp") if size == 2 else None
        gradients = {f"w{n}": torch.full((2,), n + 1.0) for n in range(5000)}
        with mock.patch.object(collectives, "MAXIMA_SLOTS", 1):
            monitor, _ = holding(gradients, process_group=group, log_layer_norms=True)
            with counted_collectives() as found[size]:
                assert monitor.step()["abs_max/grad/w4999"] == 5000
    return found


def maxima(slots):
    own = torch.tensor([-1.0 - dist.get_rank(), dist.get_rank() - 2, -math.inf, 1.0])
    own[3] = -math.nan if dist.get_rank() == 2 else math.inf
    with mock.patch.object(collectives, "MAXIMA_SLOTS", slots):
        return collectives.Ranks.of(None, CPU).all_reduce_sum({}, own)["maxima"].tolist()


def accumulated_with_scale_grads():
    pipeline = Pipeline(scale_grads=True)
    optimizer = staged.adamw(pipeline.parameters)
    monitor = GradMonitor(pipeline.modules, optimizer, log_noise_scale=True, **pipeline.groups)
    for count in pipeline.backward(0)[1] + pipeline.backward(1)[1]:
        monitor.add_micro_batch(count)
    monitor.step()


def miscounted(counts_by_stage):
    pipeline = Pipeline()
    optimizer = staged.adamw(pipeline.parameters)
    monitor = GradMonitor(pipeline.modules, optimizer, log_noise_scale=True, **pipeline.groups)
    pipeline.backward(0)
    for count in counts_by_stage[pipeline.group.rank()]:
        monitor.add_micro_batch(count)
    return monitor.step()


INTERLEAVED = "ScheduleInterleaved1F1B", (1, 2, 4)
LAYOUTS = {
    "GPipe": partial(monitored, "ScheduleGPipe", scale_grads=True),
    "1F1B on four unequal stages": partial(monitored, cuts=(1, 4, 5), ranks=4, as_stages=True),
    "interleaved": partial(monitored, *INTERLEAVED, renumbered=True),
    "DDP": partial(monitored, data=2, ddp=True),
    "FSDP2": partial(monitored, data=2, scale_grads=True),
    "interleaved FSDP2": partial(monitored, *INTERLEAVED, data=2),
    "tensor": partial(monitored, cuts=(3,), tensor=2, scale_grads=True),
    "tensor, with an unsplit stage": partial(monitored, cuts=(1,), tensor=2),
    "tied": partial(monitored, tied=True, options=NO_NOISE),
    "tied FSDP2": partial(monitored, tied=True, data=2, options=NO_NOISE),
    "a frozen stage": partial(monitored, frozen=2),
}
if torch.__version__ >= "2.13":  # In 2.11 this schedule sends to its own rank, which gloo cannot.
    LAYOUTS["zero bubble in a V"] = partial(
        monitored, "ScheduleZBVZeroBubble", (1, 2, 4), renumbered=True, as_stages=True
    )
CLIPPED = {
    "functions, interleaved": partial(clipped, *INTERLEAVED),
    "functions, tied FSDP2": partial(clipped, tied=True, data=2),
    "functions, tensor": partial(clipped, cuts=(1,), tensor=2),
}
EXPERTS = {
    f"experts, {kind}": partial(with_experts, kind)
    for kind in ("plain", "DTensor", "sharded again")
}
REFUSED = {
    "are tied across stages": partial(monitored, tied=True),
    "log_activations=True: it cannot span": partial(monitored, options={"log_activations": True}),
    "pass scale_grads=False": accumulated_with_scale_grads,
    "were given different micro-batches": partial(miscounted, [[1] * 4, [2] * 4]),
    "saw 4 gradients of one parameter in 0": partial(miscounted, [[], []]),
    "under expert parallelism": partial(with_experts, "noise"),
    "mixes the batches": lambda: holding(
        {"w": torch.ones(1)}, expert_group=dist.group.WORLD, experts=["w"], log_noise_scale=True
    ),
    "expert_group needs experts": lambda: holding(
        {"w": torch.ones(1)}, expert_group=dist.group.WORLD
    ),
    "lacks ranks of pipeline_group": lambda: get_total_norm(
        [], pipeline_group=dist.group.WORLD, process_group=mesh_of(2).get_group("pp")
    ),
    "tied or were seeded alike": lambda: get_total_norm(
        nn.Parameter(seeded(0, 3)), pipeline_group=dist.group.WORLD
    ),
}


def _all_cases(folder):
    results = {name: run() for name, run in (LAYOUTS | CLIPPED | EXPERTS).items()}
    for words, run in REFUSED.items():
        with pytest.raises(SettingError) as error:
            run()
        results[words] = str(error.value)
    stores = {"output_dir": folder if dist.get_rank() == 0 else None}
    results["NaN"] = monitored(cuts=(1, 4, 5), ranks=4, nan_at=1, options=stores)
    results["all stages count"] = miscounted([[1] * 4] * 2), miscounted([[], [1] * 4])
    results["separate experts"] = separate_experts()
    results["suspects"] = suspects()
    results["scale"] = scales_after_an_overflow_on_one_stage()
    results["bytes"] = carried_bytes()
    results["maxima"] = maxima(1), maxima(8)
    return results


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipelines")
    first, *others = on_ranks(4, _all_cases, folder)
    for name in first:
        assert [repr(other[name]) for other in others] == [repr(first[name])] * 3, name
    return first | {"folder": folder}


def expected(run, **keywords):
    layout, layers = run.keywords, staged.layers()
    if layout.get("tied"):
        layers[-1].weight = layers[0].weight
    for layer in layers[: layout.get("frozen", 0)]:
        layer.requires_grad_(False)
    history = staged.truth(nn.Sequential(*layers), layout.get("data", 1), **keywords)
    assert all(step["clip_factor"] < 0.5 for step in history)

    def in_stage(name):
        number, _, rest = name.partition(".")
        stage = sum(cut <= int(number) for cut in run.args[1])
        return f"stage_{stage}.{int(number) - [0, *run.args[1]][stage]}.{rest}"

    history = staged.renamed(history, in_stage) if layout.get("renumbered") else history
    return staged.without_noise(history) if layout.get("tied") else history


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_agrees_with_the_oracle(cases, layout):
    assert_agree(cases[layout], expected(LAYOUTS[layout]))
    if "tied" not in layout:
        replicas = LAYOUTS[layout].keywords.get("data", 1)
        assert cases[layout][0]["samples"] == replicas * MICRO_BATCHES * staged.SAMPLES


@pytest.mark.skipif(not os.environ.get("EIGHT_RANKS"), reason="set EIGHT_RANKS=1")
def test_pipeline_tensor_and_data_parallelism_together():
    run = partial(monitored, cuts=(3,), data=2, tensor=2, scale_grads=True)
    for history in on_ranks(8, run):
        assert_agree(history, expected(run))


@pytest.mark.parametrize("layout", CLIPPED)
def test_the_functions_agree_with_the_oracle(cases, layout):
    wanted = expected(CLIPPED[layout])
    for step in wanted:
        step["largest"] = max(v for k, v in step.items() if k.startswith("abs_max/"))
        step["after"] = LIMIT
    keys = ["grad_norm", "l2_norm/grad/global", "largest", "after"]
    assert_agree(cases[layout], wanted, keys=keys)
    weights = math.hypot(*(v for k, v in wanted[0].items() if k.startswith("l2_norm/param/")))
    assert cases[layout][1]["weights"] == pytest.approx(weights, rel=1e-6)


@pytest.mark.parametrize("layout", EXPERTS)
def test_stacked_experts_agree_with_the_oracle(cases, layout):
    wanted = staged.without_noise(staged.truth(expert_model(), 4))
    assert wanted[0]["idle_experts/2.experts"] == 1
    assert_agree(cases[layout], [step | {"alone": step["grad_norm"]} for step in wanted])


def test_separate_experts_have_names_of_their_own(cases):
    wanted = {"dense": 4, "first.ep_rank_0": 3, "first.ep_rank_1": 0, "own": 6}
    wanted["global"] = math.hypot(*wanted.values())
    found = {k: v for k, v in cases["separate experts"].items() if k.startswith("l2_norm")}
    assert found == pytest.approx({f"l2_norm/grad/{name}": v for name, v in wanted.items()})


def test_a_tie_needs_equal_weights_and_equal_gradients(cases):
    for name, norms in cases["suspects"].items():
        copies = 1 if name.startswith(("tied", "no tensors")) else 2
        assert norms == pytest.approx([math.sqrt(copies)] * len(norms)), name


def test_a_nan_on_one_stage_makes_all_skip(cases):
    first, skipped, third = cases["NaN"]
    assert math.isnan(skipped["grad_norm"]) and third["skipped_steps"] == 1
    assert_agree([first, third], expected(LAYOUTS["GPipe"], steps=[0, 2]))
    records = stored(cases["folder"])
    assert [list(incident["parameters"]) for incident in records.incidents] == [["1.norm.weight"]]
    assert records.metrics[0]["loss"] == pytest.approx(first["loss"], rel=1e-5)


def test_an_overflow_on_one_stage_lowers_the_loss_scale_of_all(cases):
    assert cases["scale"] == 4


def test_several_stages_in_one_process_with_a_sparse_gradient():
    embedding, *rest = staged.layers()
    embedding.sparse, stages = True, [embedding, nn.Sequential(*rest)]
    model = nn.Sequential(*stages)
    monitor = GradMonitor(stages, torch.optim.SGD(model.parameters()), log_noise_scale=True)
    total = staged.targets(staged.batch(0, 0)[1])
    for tokens, labels in staged.micro_batches(0, 0):
        (staged.summed_loss(model(tokens), labels) / total).backward()
        monitor.add_micro_batch(staged.targets(labels))
    keys = ["grad_norm", "noise_scale/grad_sq", "noise_scale/trace"]
    assert_agree([monitor.step()], expected(LAYOUTS["GPipe"], steps=[0]), keys=keys)


def test_all_stages_may_count_the_micro_batches_or_the_last_alone(cases):
    by_all, by_last = cases["all stages count"]
    assert "noise_scale/trace" in by_all and by_all == pytest.approx(by_last)


@pytest.mark.parametrize("words", REFUSED)
def test_refusals_name_the_cause(cases, words):
    assert words in cases[words] and "\n" not in cases[words]


def test_a_step_has_two_collectives_with_optimizer_metrics_in_any_layout(cases):
    counts = {name: [step["collectives"] for step in cases[name]] for name in LAYOUTS}
    # At the first, the other stages learn of the loss, and a tie is confirmed.
    assert counts == {name: [4 + ("tied" in name), 2, 2] for name in LAYOUTS}


def test_the_bytes_do_not_grow_with_the_ranks(cases):
    assert cases["bytes"] == {2: [120_432, 40_000], 4: [120_432, 40_000]}


def test_maxima_keep_their_sign_and_a_nan(cases):
    for found in cases["maxima"]:
        assert found == pytest.approx([-1, 1, -math.inf, math.nan], nan_ok=True)
