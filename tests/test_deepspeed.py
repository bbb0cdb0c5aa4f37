"""`torchtune_gradnorm.deepspeed.attach` on real engines and gloo ranks, against float64."""

import copy
import math
import os
import sys
from functools import cache, partial
from pathlib import Path

import pytest
import staged
import torch
import torch.distributed as dist
from staged import LIMIT, MICRO_BATCHES, OPTIONS, SAMPLES, STEPS
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from torchtune_gradnorm import SettingError

from ranks import on_ranks
from runs import assert_agree, stored

NO_NOISE = {"log_noise_scale": False}
BF16 = {"bf16": {"enabled": True}}


def fresh_deepspeed():
    """Several engines share a process, which DeepSpeed does not expect."""
    os.environ["DS_ACCELERATOR"] = "cpu"
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    import deepspeed

    deepspeed.init_distributed("gloo")
    deepspeed.utils.groups.mpu = None
    return deepspeed


def mean_loss(logits, labels):
    return staged.summed_loss(logits.float(), labels) / labels.numel()


class ToShards(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, group: vars(ctx).update(group=group) or x.view_as(x))
    backward = staticmethod(lambda ctx, gradient: (_added(gradient, ctx.group), None))


class FromShards(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, group: _added(x, group))
    backward = staticmethod(lambda ctx, gradient: (gradient, None))


def _added(tensor, group):
    dist.all_reduce(tensor := tensor.clone(), group=group)
    return tensor


def split_as_megatron_does(block, group, is_marked=True):
    for layer, name, dim in (
        (block.up, "weight", 0),
        (block.up, "bias", 0),
        (block.down, "weight", 1),
    ):
        shard = getattr(layer, name).detach().chunk(group.size(), dim)[group.rank()]
        setattr(layer, name, nn.Parameter(shard.clone()))
        getattr(layer, name).tensor_model_parallel = is_marked
    block.up.register_forward_pre_hook(lambda _, inputs: ToShards.apply(*inputs, group))
    block.down.register_forward_hook(lambda _, inputs, output: FromShards.apply(output, group))


class Routed(nn.Module):
    """DeepSpeed's MoE layer of four experts, or with no `ranks` the same in plain torch."""

    def __init__(self, ranks):
        super().__init__()
        experts = [nn.Linear(staged.WIDTH, staged.WIDTH) for _ in range(4)]
        gate = nn.Linear(staged.WIDTH, 4, bias=False)
        gate.weight.data[3] = gate.weight.data[:3].mean(dim=0)  # So it is never the largest.
        self.ranks, self.moe = ranks, nn.Module()
        if ranks:
            from deepspeed.moe.layer import MoE

            self.moe = MoE(staged.WIDTH, experts[0], 4, ranks, capacity_factor=4, use_rts=False)
            layer, first = self.moe.deepspeed_moe, dist.get_rank() % ranks * 4 // ranks
            layer.gate.wg.load_state_dict(gate.state_dict())
            for own, expert in zip(layer.experts.deepspeed_experts, experts[first:], strict=False):
                own.load_state_dict(expert.state_dict())
        else:
            inner = nn.ModuleDict({"deepspeed_experts": nn.ModuleList(experts)})
            self.moe.deepspeed_moe = nn.ModuleDict(
                {"gate": nn.ModuleDict({"wg": gate}), "experts": inner}
            )

    def forward(self, x):
        if self.ranks:
            return x + self.moe(x)[0]
        share, chosen = self.moe.deepspeed_moe.gate.wg(x).softmax(-1).max(-1, keepdim=True)
        experts = self.moe.deepspeed_moe.experts.deepspeed_experts
        return x + share * sum(expert(x) * (chosen == n) for n, expert in enumerate(experts))


def model_of(kind, expert_ranks=None):
    if kind == "stacked":
        return staged.expert_model()
    layers = staged.layers()
    if kind == "moe":
        layers[2] = Routed(expert_ranks)
    if kind == "tied":
        layers[-1].weight = layers[0].weight
    return nn.Sequential(*layers)


@cache
def grid_of(stages, tensor):
    from deepspeed.runtime.pipe.topology import PipelineParallelGrid, PipeModelDataParallelTopology

    topology = PipeModelDataParallelTopology(
        stages, tensor, dist.get_world_size() // stages // tensor
    )
    return topology, PipelineParallelGrid(topology)


def engine_of(
    zero, kind="plain", *, stages=0, tensor=1, expert_ranks=2, config=None, is_marked=True
):
    deepspeed, mpu = fresh_deepspeed(), None
    model = model_of(kind, expert_ranks)
    if stages or tensor > 1:
        topology, mpu = grid_of(stages or 1, tensor)
    for block in model[1:-1] if tensor > 1 else ():
        split_as_megatron_does(block, mpu.get_slice_parallel_group(), is_marked)
    if stages:
        layers, mpu = list(model), None
        if kind == "tied":
            tied = partial(
                deepspeed.pipe.TiedLayerSpec,
                "embedding",
                nn.Embedding,
                *layers[0].weight.shape,
                _weight=layers[0].weight.data,
            )
            layers[0], layers[-1] = tied(), tied(forward_fn=lambda layer, x: x @ layer.weight.T)
        model = deepspeed.PipelineModule(
            layers, topology=topology, loss_fn=mean_loss, partition_method="uniform"
        )
    parameters = list(model.parameters())
    if kind == "moe":
        groups = {"params": parameters, "name": "dense"}
        parameters = deepspeed.moe.utils.split_params_into_different_moe_groups_for_optimizer(
            groups
        )
    settings = {
        "train_micro_batch_size_per_gpu": SAMPLES,
        "gradient_accumulation_steps": MICRO_BATCHES,
        "gradient_clipping": LIMIT,
        "zero_optimization": {
            "stage": zero,
            "reduce_bucket_size": 10_000,
            "allgather_bucket_size": 10_000,
        },
    }
    settings |= copy.deepcopy(config or {})
    optimizer = None if "optimizer" in settings else staged.adamw(parameters)
    return deepspeed.initialize(
        model=model, optimizer=optimizer, model_parameters=parameters, config=settings, mpu=mpu
    )[0]


def take_step(engine, step):
    batches = staged.micro_batches(step, engine.data_parallel_group.rank(), masked=False)
    if engine.pipeline_parallelism:
        engine.train_batch(iter(batches))
        return
    for tokens, labels in batches:
        engine.backward(mean_loss(engine(tokens), labels))
        engine.step()


def trained(*layout, options=None, nan_at=None, steps=range(STEPS), **keywords):
    engine, history = engine_of(*layout, **keywords), []
    from torchtune_gradnorm.deepspeed import attach

    engine.lr_scheduler = torch.optim.lr_scheduler.ConstantLR(engine.basic_optimizer, factor=1)
    monitor = attach(engine, **OPTIONS | (options or {}))
    for step in steps:
        factor = math.nan if step == nan_at and dist.get_rank() == 0 else 1
        with list(engine.module.parameters())[-1].register_hook(partial(torch.mul, other=factor)):
            take_step(engine, step)
        history.append(monitor.metrics | {"scheduled": engine.lr_scheduler.last_epoch})
    return history


def accelerated():
    fresh_deepspeed()
    from accelerate import Accelerator, DeepSpeedPlugin, PartialState

    from torchtune_gradnorm.deepspeed import attach

    PartialState(cpu=True)  # Without a GPU, Accelerate would take each rank for the only one.
    plugin = DeepSpeedPlugin(
        zero_stage=2, gradient_accumulation_steps=MICRO_BATCHES, gradient_clipping=LIMIT
    )
    plugin.deepspeed_config["train_micro_batch_size_per_gpu"] = SAMPLES
    plugin.deepspeed_config["zero_optimization"]["reduce_bucket_size"] = 10_000
    accelerator, model, history = Accelerator(deepspeed_plugin=plugin), model_of("plain"), []
    model, optimizer = accelerator.prepare(model, staged.adamw(model.parameters()))
    monitor = attach(model, **OPTIONS)
    for step in range(STEPS):
        for tokens, labels in staged.micro_batches(step, dist.get_rank(), masked=False):
            with accelerator.accumulate(model):
                accelerator.backward(mean_loss(model(tokens), labels))
                optimizer.step()
                optimizer.zero_grad()
        history.append(monitor.metrics)
    return history


def resumed(folder):
    """Steps 3 to 9 of a run, and the same from its checkpoint."""
    board = {"tensorboard": {"enabled": True, "output_path": str(folder), "job_name": "board"}}
    runs = []
    for is_resumed in (False, True):
        engine = engine_of(1, stages=2, config={} if is_resumed else board)
        from torchtune_gradnorm.deepspeed import attach

        monitor = attach(engine, log_noise_scale=True, output_dir=folder)
        if is_resumed:
            _, state = engine.load_checkpoint(folder / "saved")
            assert state["own"] == 7
        for step in range(monitor.steps_done, 9):
            take_step(engine, step)
            if step == 6:
                engine.save_checkpoint(folder / "saved", client_state={"own": 7})
        runs.append(monitor.metrics)
    return runs


def unfrozen():
    engine = engine_of(0)
    from torchtune_gradnorm.deepspeed import attach

    engine.module[0].requires_grad_(False)
    monitor = attach(engine)
    engine.module[0].requires_grad_(True)
    take_step(engine, 0)
    return monitor.metrics


def in_fp16():
    accelerator = fresh_deepspeed().accelerator.get_accelerator()
    accelerator.is_fp16_supported = lambda: True
    accelerator.supported_dtypes = lambda: [torch.float, torch.bfloat16, torch.half]
    trained(0, config={"fp16": {"enabled": True}})


def attached(engine, *all_options):
    from torchtune_gradnorm.deepspeed import attach

    for options in all_options:
        attach(engine, **options)


LAYOUTS = {f"ZeRO {zero}": partial(trained, zero) for zero in range(4)}
LAYOUTS |= {f"ZeRO {zero}, stacked": partial(trained, zero, "stacked") for zero in (2, 3)}
LAYOUTS |= {f"ZeRO {zero}, tensor": partial(trained, zero, tensor=2) for zero in range(4)}
LAYOUTS |= {
    f"ZeRO {zero}, MoE": partial(trained, zero, "moe", options=NO_NOISE) for zero in range(3)
}
LAYOUTS |= {
    "ZeRO 2, MoE on every rank": partial(trained, 2, "moe", expert_ranks=1),
    "ZeRO 0, pipeline, tied": partial(trained, 0, "tied", stages=2),
    "ZeRO 1, pipeline, tied": partial(trained, 1, "tied", stages=2),
    "ZeRO 1, pipeline": partial(trained, 1, stages=2),
    "ZeRO 0, four stages, tied": partial(trained, 0, "tied", stages=4),
    "ZeRO 1, pipeline, tensor, tied": partial(trained, 1, "tied", stages=2, tensor=2),
    "ZeRO 1, four stages, tied": partial(trained, 1, "tied", stages=4),
    "ZeRO 0, bf16": partial(trained, 0, config=BF16),
    "ZeRO 0, pipeline, tied, bf16": partial(trained, 0, "tied", stages=2, config=BF16),
    "ZeRO 1, pipeline, tied, bf16": partial(trained, 1, "tied", stages=2, config=BF16),
}
SKIPPING = ["ZeRO 0, bf16", "ZeRO 0, four stages, tied", "ZeRO 1, pipeline"]
REFUSED = {
    "under expert parallelism": partial(trained, 1, "moe"),
    "tensor_model_parallel": partial(trained, 0, tensor=2, is_marked=False),
    "cannot span pipeline stages": partial(trained, 0, stages=2, options={"log_activations": True}),
    "gradient_clipping=0.1; set one": partial(trained, 0, options={"clip_grad_norm": 2}),
    "MoE layers beside tensor": lambda: attached(_with_moe_flag(engine_of(0, tensor=2)), {}),
    "fp16 at stage 0": in_fp16,
    "already attached": lambda: attached(engine_of(0), {}, {}),
    "pass the engine": lambda: attached(nn.Linear(1, 1), {}),
}


def _with_moe_flag(engine):
    engine.has_moe_layers = True
    return engine


def _all_cases(folder):
    results = {name: run() for name, run in LAYOUTS.items()}
    results |= {f"{name} NaN": LAYOUTS[name](nan_at=1) for name in SKIPPING}
    for words, run in REFUSED.items():
        with pytest.raises(SettingError) as error:
            run()
        results[words] = str(error.value)
    results["own limit"] = trained(
        2, config={"gradient_clipping": 0}, options={"clip_grad_norm": LIMIT}
    )
    results["unfrozen"] = unfrozen()
    return results | {"resumed": resumed(folder), "Accelerate": accelerated()}


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepspeed")
    first, *others = on_ranks(4, _all_cases, folder)
    for name in first:
        assert [repr(other[name]) for other in others] == [repr(first[name])] * 3, name
    return first | {"folder": folder}


def expected(run, ranks=4, **keywords):
    kind, layout = [*run.args, "plain"][1], run.keywords
    replicas = ranks // layout.get("stages", 1) // layout.get("tensor", 1)
    history = staged.truth(model_of(kind), replicas, masked=False, **keywords)
    assert all(step["clip_factor"] < 0.5 for step in history)
    if kind == "tied":
        history = staged.renamed(
            history, lambda n: "tied_modules.embedding.weight" if n == "0.weight" else n
        )
    return staged.without_noise(history) if layout.get("options") == NO_NOISE else history


def assert_right(history, layout, **keywords):
    wanted = expected(LAYOUTS[layout], **keywords)
    if "bf16" in layout:
        # Stage 0 takes a first step on zeros, so its updates are not those of a fresh AdamW.
        kinds = "grad", "l2_norm/grad", "l2_norm/moment", "noise", "loss"
        keys = [key for key in wanted[0] if key.startswith(kinds)]
        assert_agree(history, wanted, rel=0.05, keys=keys)
    else:
        assert_agree(history, wanted)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_agrees_with_the_oracle(cases, layout):
    assert_right(cases[layout], layout)


@pytest.mark.parametrize("case", ["Accelerate", "own limit"])
def test_other_ways_to_set_it_up_agree_too(cases, case):
    assert_right(cases[case], "ZeRO 2")


def test_stage_0_follows_a_layer_that_is_unfrozen(cases):
    assert_agree([cases["unfrozen"]], expected(LAYOUTS["ZeRO 0"], steps=[0]), keys=["grad_norm"])


@pytest.mark.skipif(not os.environ.get("EIGHT_RANKS"), reason="set EIGHT_RANKS=1")
def test_pipeline_tensor_and_data_parallelism_together():
    layout = "ZeRO 1, pipeline, tensor, tied"
    for history in on_ranks(8, LAYOUTS[layout]):
        assert_right(history, layout, ranks=8)


@pytest.mark.parametrize("layout", SKIPPING)
def test_a_nan_on_one_rank_makes_all_skip(cases, layout):
    first, skipped, third = cases[f"{layout} NaN"]
    assert math.isnan(skipped["grad_norm"])
    assert (third["skipped_steps"], third["scheduled"]) == (1, 2)
    assert_right([first, third], layout, steps=[0, 2])


@pytest.mark.parametrize("words", REFUSED)
def test_refusals_name_the_cause(cases, words):
    assert words in cases[words] and "\n" not in cases[words]


def test_the_noise_scale_survives_a_checkpoint_and_reaches_tensorboard_and_the_records(cases):
    whole, continued = cases["resumed"]
    assert continued == whole and "noise_scale/tokens" not in whole
    board = EventAccumulator(str(cases["folder"] / "board")).Reload()
    last = board.Scalars("Train/Samples/noise_scale/samples")[-1]
    assert last.step == 9 * 2 * MICRO_BATCHES * SAMPLES
    assert last.value == pytest.approx(whole["noise_scale/samples"])
    assert stored(cases["folder"]).steps == list(range(1, 10))
