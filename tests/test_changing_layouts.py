"""Whatever the ranks hold, and however that changes, a norm is the true one or is refused."""

import math
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.optim import SGD

from torchtune_gradnorm import GradMonitor, Mean, SettingError, clip_grad_norm_

import oracle
from ranks import on_ranks
from runs import stored


def refusal_or(function):
    try:
        return function()
    except SettingError as error:
        return str(error)


def layouts():
    """Each way to hold a tensor: None for a plain one, or a mesh and its placements."""
    line = init_device_mesh("cpu", (dist.get_world_size(),))
    found = [None, (line, [Shard(0)]), (line, [Replicate()])]
    if dist.get_world_size() == 4:
        grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("rows", "columns"))
        found += [(grid, [Replicate(), Shard(0)]), (grid, [Shard(0), Shard(1)])]
        found += [(grid["columns"], [Shard(1)])]
    return found


def spread(tensor, layout):
    return (
        tensor.clone()
        if layout is None
        else distribute_tensor(tensor.clone(), *layout, src_data_rank=None)
    )


class Scenario:
    """All ranks draw the same history. Some of its events reach one rank only."""

    CHANGES = ("freeze", "unfreeze", "resize", "replace", "add", "rename")

    def __init__(self, seed, choices):
        self.rng, self.choices = random.Random(seed), choices
        self.generator = torch.Generator().manual_seed(seed)
        self.model, self.layouts, self.shapes, self.frozen = nn.Module(), {}, {}, set()
        self.optimizer = SGD([nn.Parameter(torch.zeros(0), requires_grad=False)], lr=0)
        self.is_alike = True  # Whether the ranks still hold one model.
        for _ in range(self.rng.randint(2, 4)):
            self.change("add", everywhere=True)
        self.monitor = GradMonitor(
            self.model, self.optimizer, log_layer_norms=True, on_grad_spike="ignore"
        )

    def one_rank(self):
        return self.rng.randrange(dist.get_world_size())

    def change(self, kind, everywhere):
        name = f"w{len(self.layouts)}" if kind == "add" else self.rng.choice(sorted(self.layouts))
        shape, layout = (
            (self.rng.randint(1, 7), self.rng.randint(1, 5)),
            self.rng.choice(self.choices),
        )
        is_here = self.one_rank() == dist.get_rank() or everywhere
        self.is_alike &= everywhere
        if kind in ("freeze", "unfreeze"):
            if everywhere:
                (self.frozen.add if kind == "freeze" else self.frozen.discard)(name)
            if is_here:
                getattr(self.model, name).requires_grad_(kind == "unfreeze")
        elif kind == "rename":
            if is_here and not everywhere:
                self.model.register_parameter(name.upper(), self.model._parameters.pop(name))
        elif kind == "resize" and self.layouts[name] is None:
            if is_here:
                getattr(self.model, name).grad = None
                getattr(self.model, name).data = torch.zeros(shape)
            if everywhere:
                self.shapes[name] = shape
        else:
            if is_here:
                old, new = (
                    getattr(self.model, name, None),
                    nn.Parameter(spread(torch.zeros(shape), layout)),
                )
                self.model.register_parameter(name, new)
                held = self.optimizer.param_groups[0]["params"]
                held[:] = [p for p in held if p is not old] + [new]
            if everywhere:
                self.layouts[name], self.shapes[name] = layout, shape
                self.frozen.discard(name)

    def step(self):
        """What the monitor said, and the true norms. Those are None if there is no one model."""
        if self.rng.random() < 0.6:
            self.change(self.rng.choice(self.CHANGES), everywhere=self.rng.random() < 0.8)
        truth = {
            n: torch.randn(s, generator=self.generator)
            for n, s in self.shapes.items()
            if n not in self.frozen
        }
        for own_name, parameter in self.model.named_parameters():
            name = own_name.lower()
            is_known = name in truth and parameter.shape == truth[name].shape
            whole = truth[name] if is_known else torch.ones(parameter.shape)
            layout = (
                (parameter.device_mesh, parameter.placements)
                if isinstance(parameter, DTensor)
                else None
            )
            parameter.grad = spread(whole, layout) if parameter.requires_grad else None

        has_replica_fault = False
        if truth and self.is_alike and self.rng.random() < 0.3:
            name, rank, loses = (
                self.rng.choice(sorted(truth)),
                self.one_rank(),
                self.rng.random() < 0.6,
            )
            parameter = getattr(self.model, name)
            places = spread(
                torch.arange(truth[name].numel()).view_as(truth[name]), self.layouts[name]
            )
            held = [None] * dist.get_world_size()
            dist.all_gather_object(
                held, getattr(places, "_local_tensor", places).flatten().tolist()
            )
            has_replica_fault = bool(held[rank]) and held.count(held[rank]) > 1
            truth[name].view(-1)[held[rank]] *= 0 if loses else 3
            if dist.get_rank() == rank and loses:
                parameter.grad = None
            elif dist.get_rank() == rank:
                getattr(parameter.grad, "_local_tensor", parameter.grad).mul_(3)

        names = {
            f"m{self.rng.randrange(20)}": self.one_rank() for _ in range(self.rng.randrange(3))
        }
        means = {name: Mean(6.0, 2) for name, rank in names.items() if rank == dist.get_rank()}
        said = refusal_or(lambda: self.monitor.step(means | {"loss": dist.get_rank()}))
        wanted = {f"l2_norm/grad/{name}": oracle.norm(g) for name, g in truth.items()}
        wanted |= {
            "grad_norm": oracle.norm(*truth.values()),
            "loss": (dist.get_world_size() - 1) / 2,
        }
        wanted |= dict.fromkeys(names, 3.0)
        # `clip_grad_norm_` talks only to the ranks of its tensors' meshes.
        sizes = [layout[0].size() for layout in self.layouts.values() if layout]
        if self.is_alike and dist.get_world_size() in sizes:
            clipped = refusal_or(lambda: float(clip_grad_norm_(self.model.parameters(), math.inf)))
        else:
            clipped = None
        return said, clipped, wanted, has_replica_fault, self.is_alike


def _histories(seeds):
    choices, steps = layouts(), []
    for seed in seeds:
        scenario = Scenario(seed, choices)
        for _ in range(6):
            steps.append((seed, *scenario.step()))
            if not scenario.is_alike:
                break
    return steps


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_any_history_gives_the_true_norm_or_one_refusal_on_all_ranks(ranks):
    results = on_ranks(ranks, _histories, range(100 * ranks, 100 * ranks + 60))
    assert all(result == results[0] for result in results)
    refused = 0
    for seed, said, clipped, wanted, has_replica_fault, is_alike in results[0]:
        refused += isinstance(said, str)
        if has_replica_fault:
            assert "not replicas" in said, seed
            assert clipped is None or "not replicas" in clipped, seed
        elif is_alike or not isinstance(said, str):  # A change on one rank may change nothing.
            assert {key: said[key] for key in wanted} == pytest.approx(wanted, rel=1e-6), seed
            assert clipped in (None, pytest.approx(wanted["grad_norm"], rel=1e-6)), seed
    assert 20 < refused < len(results[0]) / 2


def _monitor_of(gradients, **keywords):
    model = nn.ParameterDict({name: torch.zeros_like(g) for name, g in gradients.items()})
    for name, gradient in gradients.items():
        model[name].grad = gradient
    return GradMonitor(model, SGD(model.parameters(), lr=0, foreach=False), **keywords), model


def _named_cases(folder):
    rank, mesh = dist.get_rank(), init_device_mesh("cpu", (2,))
    own, results = torch.full((2,), 3.0 + rank), {}

    def sharded():
        return spread(torch.tensor([3.0, 4.0, 12.0, 0.0]), (mesh, [Shard(0)]))

    def norm(gradients, **keywords):
        return refusal_or(lambda: _monitor_of(gradients, **keywords)[0].step()["grad_norm"])

    monitor, model = _monitor_of({"w": sharded()})
    model["w"].grad = None if rank else model["w"].grad
    results["missing shard"] = (
        monitor.step()["grad_norm"],
        float(clip_grad_norm_(model.parameters(), 1)),
    )

    results["equal stages"] = norm({"w": own})
    results["unequal stages"] = norm({"w": torch.ones(2 + rank)})
    results["unlike names"] = norm({f"w{rank}": own})
    results["experts"] = norm({"w": sharded(), "expert": own})
    experts = _monitor_of({"w": sharded(), "expert": own})[1]
    results["experts, clipped"] = refusal_or(lambda: clip_grad_norm_(experts.parameters(), 1))
    some = [experts["w"], experts["expert"]][: 1 + rank]
    results["other lists"] = refusal_or(lambda: clip_grad_norm_(some, 1))
    results["options"] = norm({"w": sharded()}, log_layer_norms=bool(rank))
    alone = [dist.new_group([r]) for r in range(2)][rank]
    results["half a mesh"] = norm({"w": sharded()}, process_group=alone)
    results["separate models"] = norm({"w": own}, process_group=alone) == oracle.norm(own)

    monitor, model = _monitor_of({"w": spread(torch.zeros(4), (mesh, [Replicate()]))})
    model["w"].grad = sharded()
    results["gradient in another layout"] = monitor.step()["grad_norm"]

    monitor, _ = _monitor_of({"w": sharded()})
    means = (
        {"accuracy": Mean(100, 1), "loss": Mean(1, 1)}
        if rank
        else {"loss": Mean(3, 1), "z": Mean(8, 2)}
    )
    results["means"] = monitor.step(means | {f"extra{n}": n for n in range(40 * rank)})
    if rank:
        monitor.load_state_dict(monitor.state_dict() | {"steps": 7})
    results["steps"] = refusal_or(monitor.step)

    for writer in range(2):
        norm({"w": sharded()}, output_dir=folder / str(writer) if rank == writer else None)
    return results


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layouts")
    first, second = on_ranks(2, _named_cases, folder)
    assert first == second
    return first | {"folder": folder}


def test_a_shard_without_a_gradient_counts_as_zero(cases):
    assert cases["missing shard"] == (5, 5)


def test_a_gradient_may_be_laid_out_unlike_its_parameter(cases):
    assert cases["gradient in another layout"] == 13


def test_ranks_may_train_separate_models(cases):
    assert cases["separate models"]


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("equal stages", ["hold w,", "pipeline_group"]),
        (
            "unequal stages",
            ["w has the shape [2] on rank 0, and the shape [3] on rank 1", "pipeline_group"],
        ),
        ("unlike names", ["Rank 0 trains w0, and rank 1 does not", "pipeline_group"]),
        ("experts", ["hold expert,", "DTensors"]),
        ("experts, clipped", ["not replicas", "DTensors"]),
        ("other lists", ["same parameters on every rank"]),
        ("options", ["log_layer_norms=False", "rank 1 has True"]),
        ("half a mesh", ["outside process_group"]),
        ("steps", ["at step 2", "at step 8", "load_state_dict"]),
    ],
)
def test_refusals_name_the_cause_and_the_fix(cases, case, words):
    assert all(word in cases[case] for word in words), cases[case]


def test_each_mean_is_over_the_ranks_that_gave_it(cases):
    assert [cases["means"][name] for name in ("loss", "accuracy", "z", "extra39")] == [
        2,
        100,
        4,
        39,
    ]


def test_records_are_written_by_whichever_rank_has_the_output_dir(cases):
    assert [stored(cases["folder"] / str(rank)).metrics[0]["grad_norm"] for rank in range(2)] == [
        13,
        13,
    ]


def _stages():
    torch.manual_seed(0)
    return [
        nn.Sequential(nn.Linear(4, 4), nn.Tanh()),
        nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)),
    ]


def _pipelined_step(is_tied):
    rank, stages = dist.get_rank(), _stages()
    if is_tied:
        stages[1][1].weight.data.copy_(stages[0][0].weight)
    model, inputs, losses = stages[rank], torch.randn(4, 4), []
    monitor = GradMonitor(
        model,
        SGD(model.parameters(), lr=1),
        pipeline_group=dist.group.WORLD,
        clip_grad_norm=0.1,
        log_layer_norms=True,
    )
    schedule = ScheduleGPipe(PipelineStage(model, rank, 2, torch.device("cpu")), 2, nn.MSELoss())
    schedule.step(target=inputs, losses=losses) if rank else schedule.step(inputs)
    if is_tied:
        dist.all_reduce(model[rank].weight.grad)
    return monitor.step({"loss": Mean.of(torch.stack(losses))} if rank else None), model[
        0
    ].bias.detach()


@pytest.mark.parametrize("is_tied", [False, True])
def test_declared_pipeline_stages_add_up_and_a_tied_weight_counts_once(is_tied):
    stages, inputs = _stages(), torch.randn(4, 4).double()
    if is_tied:
        stages[1][1].weight = stages[0][0].weight
    whole = nn.Sequential(*stages).double()
    (loss := nn.functional.mse_loss(whole(inputs), inputs)).backward()
    norm = oracle.norm(*(p.grad for p in whole.parameters()))
    for stage, (metrics, bias) in zip(stages, on_ranks(2, _pipelined_step, is_tied), strict=True):
        assert (metrics["grad_norm"], metrics["loss"]) == pytest.approx((norm, loss.item()))
        assert metrics["l2_norm/grad/stage_1.0.bias"] == pytest.approx(
            oracle.norm(stages[1][0].bias.grad)
        )
        torch.testing.assert_close(bias, (stage[0].bias - stage[0].bias.grad * 0.1 / norm).float())
