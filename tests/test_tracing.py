"""Where a non-finite step began: in the recipes, in the Trainer, and on small modules."""

import math
import os
import random
from unittest.mock import patch

import numpy as np
import pytest
import torch
from test_hf import build_trainer
from torch import nn
from torch.utils.checkpoint import checkpoint

from torchtune_gradnorm.monitor.modules import named_modules
from torchtune_gradnorm.monitor.names import clean_name
from torchtune_gradnorm.monitor.origin import FREE_REPLAYS, OriginFinder
from torchtune_gradnorm.monitor.reduce.ranks import Ranks
from torchtune_gradnorm.monitor.tracing import Tracer
from torchtune_gradnorm.records.incident import Incident
from torchtune_gradnorm.records.origin import describe_origin

from ranks import launch, on_ranks
from runs import LORA, TIED, assert_same_weights, data, stored, tune, write_config

CPU = torch.device("cpu")


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factors):
        ctx.save_for_backward(factors)
        return x * factors[0]

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0][1], None


def plant(model, step, module, direction, once=False, rank=None):
    """NaN in `module` at step 2. Returns the list of that step's random draws."""
    target = next(m for name, m in model.named_modules() if clean_name(name).endswith(module))
    forward, factors, draws = target.forward, torch.ones(2), []
    target.forward = lambda *args, **rest: Scaled.apply(forward(*args, **rest), factors)
    model.register_buffer("passes", torch.zeros(()), persistent=False)

    def arm(*_):
        model.passes += 1
        factors.fill_(1)
        if step() == 2:
            draws.append((random.random(), np.random.random(), float(torch.rand(()))))
            if rank in (None, int(os.environ.get("RANK", 0))) and not (once and len(draws) > 1):
                factors[int(direction == "backward")] = math.nan

    model.register_forward_pre_hook(arm)
    return draws


def outcome(folder, model, draws):
    weights = {n: getattr(p, "_local_tensor", p).detach() for n, p in model.named_parameters()}
    state = weights | {"passes": model.passes, "random": torch.get_rng_state()}
    return {"run": stored(folder), "draws": draws, "state": state}


def run_recipe(folder, fault, recipe="full_finetune", **changes):
    from torchtune_gradnorm.training import Trainer

    os.environ["TORCH_COMPILE_BACKEND"] = "aot_eager"
    seen, build, train_step, steps = [], Trainer.__init__, Trainer.train_step, []

    def planted(self, run, model, *rest):
        seen.extend([model, plant(model, lambda: len(steps), **fault)])
        build(self, run, model, *rest)

    def counted(self, batches):
        steps.append(None)
        return train_step(self, batches)

    size = int(os.environ.get("WORLD_SIZE", 1))
    settings = {"batch_size": 2, "gradient_accumulation_steps": 2, "dataset": data(12 * size)}
    settings |= {"output_dir": str(folder), "model": TIED | {"attn_dropout": 0.1}}
    config = write_config(folder.with_suffix(f".{os.getpid()}"), **settings | changes)
    recipe += "_distributed" if size > 1 else "_single_device"
    with patch.multiple(Trainer, __init__=planted, train_step=counted):
        code, stderr = tune(["run", recipe, "--config", config])
    assert bool(code) == ("optimizer_in_bwd" in changes), code
    return outcome(folder, *seen) | {"stderr": stderr}


def run_trainer(folder, fault, **keywords):
    from torchtune_gradnorm.hf import attach

    trainer = build_trainer(folder, gradient_accumulation_steps=2, **keywords)
    draws = plant(trainer.model, lambda: trainer.state.global_step + 1, **fault)
    attach(trainer)
    trainer.train()
    return outcome(folder, trainer.model, draws)


def run_all(run, folder, cases):
    results = {}
    for name, case in cases.items():
        budget = 0 if name == "no budget" else FREE_REPLAYS
        with (
            patch("torchtune_gradnorm.monitor.origin.FREE_REPLAYS", budget),
        ):
            results[name] = run(folder / name, **case)
    return results


def cases(host, size):
    recipe = host == "recipe"
    forward = {"module": "layers.1.mlp", "direction": "forward", "rank": size - 1}
    backward = {"module": f"layers.1.{'attn' if recipe else 'self_attn'}.k_proj"}
    backward |= {"direction": "backward"}
    thrifty = {"lora": True, "gradient_checkpointing": True}
    if recipe:
        thrifty = {"recipe": "lora_finetune", "model": LORA, "save_adapter_weights_only": True}
        thrifty |= {"enable_activation_checkpointing": True}
    found = {
        "forward": {"fault": forward},
        "no budget": {"fault": forward},
        "backward": {"fault": backward},
        "once": {"fault": backward | {"once": True, "rank": size - 1}},
        "lora": {"fault": backward} | thrifty,
    }
    if recipe and size == 1:
        found["in backward"] = {"fault": forward, "optimizer_in_bwd": True}
        found["in backward"] |= {"gradient_accumulation_steps": 1}
        found["compile"] = {"fault": forward, "compile": True}
    return found


@pytest.fixture(
    scope="module",
    params=[("recipe", 1), ("recipe", 2), ("trainer", 1), ("trainer", 2)],
    ids=lambda param: f"{param[0]}{param[1]}",
)
def planted(request, tmp_path_factory):
    host, size = request.param
    run = run_recipe if host == "recipe" else run_trainer
    arguments = run_all, run, tmp_path_factory.mktemp(host), cases(host, size)
    ranks = on_ranks(size, *arguments) if size > 1 else launch(0, *arguments)
    return ranks, cases(host, size)


def origin_of(result, *keys):
    [incident] = result["run"].incidents
    return tuple(incident["origin"][key] for key in keys)


def test_tells_the_faults_apart(planted):
    ranks, cases = planted
    results, last = ranks[0], len(ranks) - 1
    for name in ("forward", "backward", "lora"):
        fault = cases[name]["fault"]
        recurs, direction, module = origin_of(results[name], "recurs", "direction", "module")
        assert (recurs, direction) == (True, fault["direction"])
        assert module.removeprefix("base_model.model.").removeprefix("model.") == fault["module"]
    assert origin_of(results["forward"], "rank") == (last,)
    assert origin_of(results["backward"], "rank", "ranks") == ((None, [0, 1]) if last else (0, [0]))
    keys = "recurs", "rank", "module", "direction", "not_replayed"
    assert origin_of(results["once"], *keys) == (False, last, None, None, None)
    assert results["once"]["run"].incidents[0]["replay"] is None
    assert origin_of(results["no budget"], *keys) == (None, last, None, "forward", "budget")
    if "compile" in cases:
        assert origin_of(results["compile"], *keys) == (True, 0, "layers.1", "forward", None)
        expected = None, 0, None, "forward", "optimizer_in_bwd"
        assert origin_of(results["in backward"], *keys) == expected
        assert "It began in the forward pass of layers.1.mlp." in results["forward"]["stderr"]


def test_a_replay_repeats_the_step_and_leaves_no_trace(planted):
    for results in planted[0]:
        replayed, plain = results["forward"], results["no budget"]
        assert replayed["draws"][:4] == plain["draws"] * 2
        assert_same_weights(replayed["state"], plain["state"])
        assert replayed["run"].metrics[-1]["loss"] == plain["run"].metrics[-1]["loss"]


class Apply(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            self.add_module(name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def traced(model, loss=torch.sum, x=None):
    with Tracer(model) as tracer:
        value = loss(model(torch.ones(2, 2, requires_grad=True) if x is None else x))
        tracer.check_loss(value)
        value.backward()
    assert not any(m._forward_hooks or m._forward_pre_hooks for _, m in named_modules(model))
    return tracer.first and tracer.first[1:]


def steep():
    """Finite forward, and not backward."""
    return Apply(lambda _, x: (x - x.detach()).sqrt())


def test_a_mask_is_not_blamed():
    def attention(factor):
        return Apply(
            lambda self, x: self.attend(x, self.mask()),
            mask=Apply(lambda _: torch.full((2, 2), -math.inf).triu(1)),
            attend=Apply(lambda _, x, mask: (x + mask).softmax(-1) * factor),
        )

    assert traced(attention(1)) is None
    assert traced(attention(math.nan)) == ("forward", "attend")


def test_a_nan_made_of_minus_infinity_names_no_module():
    model = nn.Sequential(Apply(lambda _, x: x - math.inf), nn.LayerNorm(2))
    assert traced(model) == ("forward", None)


def test_places_that_are_no_module():
    assert traced(nn.Linear(2, 2), loss=lambda y: y.sum() * math.nan) == ("forward", "(loss)")
    assert traced(nn.Linear(2, 2), x=torch.full((2,), math.nan)) == ("forward", "(input)")
    model = Apply(lambda self, x: self.next(x / 0), next=nn.Linear(2, 2))
    assert traced(model) == ("forward", "(model)")


@pytest.mark.parametrize("reentrant", [True, False])
def test_finds_the_one_broken_consumer_inside_a_checkpoint(reentrant):
    block = Apply(lambda s, x: s.a(x) + s.b(x) + s.c(x), a=nn.Tanh(), b=steep(), c=nn.Tanh())
    model = Apply(lambda s, x: checkpoint(s.block, x, use_reentrant=reentrant), block=block)
    assert traced(model) == ("backward", "block.b")


def test_a_shared_module_is_named_by_its_caller():
    root = Apply(lambda _, x: x.sqrt())
    model = nn.Sequential(nn.Sequential(root), nn.Sequential(Apply(lambda _, x: -x), root))
    assert traced(model) == ("forward", "1.1")


def test_a_model_compiled_whole_names_no_module():
    model = torch.compile(nn.Sequential(nn.Linear(2, 2), steep()), backend="eager")
    assert traced(model) == ("backward", None)


def test_the_budget_grows_with_the_run_and_survives_a_resume():
    model = nn.Linear(1, 1)

    def is_replayed(finder, step):
        incident = Incident(
            step=step, kind="nonfinite", action="skip", norm=None, baseline=None, parameters={}
        )
        finder.clear()
        finder.add_micro_batch(lambda: model(torch.ones(1)).backward())
        return finder.explain(incident).origin["recurs"] is not None

    first, second = (OriginFinder(model, Ranks([], CPU), CPU) for _ in range(2))
    assert [is_replayed(first, step) for step in range(21)] == [True] * 20 + [False]
    second.budget.load_state_dict(first.budget.state_dict())
    assert [is_replayed(second, step) for step in (99, 100, 101)] == [False, True, False]


def test_wording():
    assert describe_origin({"recurs": False, "rank": 3, "ranks": [3], "world_size": 8}) == (
        "It does not recur on a replay, so suspect the hardware or a non-deterministic kernel. "
        "It began on rank 3"
    )
    origin = {"direction": "forward", "ranks": [0, 1], "world_size": 2, "not_replayed": "deepspeed"}
    assert describe_origin(origin) == (
        "It began in the forward pass. It was on all ranks before their gradients were reduced. "
        "Whether it recurs is not known, as DeepSpeed steps within its backward call"
    )
