import collections
import functools
import math
import sys

import pytest
import torch
import torch.distributed as dist
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import oracle
import parts
from ranks import launch
from runs import (
    COSINE,
    EVERYTHING,
    TIED,
    TP_PLAN,
    UNTIED,
    assert_agree,
    assert_same_weights,
    attempt,
    data,
    file_start,
    in_steps,
    saved_weights,
    start_weights,
    train,
    train_stock,
    tune,
    write_config,
)

POISONED = {"_component_": "parts.PoisonedLoss"}
TP = {"tensor_parallel_dim": 2, "tensor_parallel_plan": TP_PLAN}


def expected(samples, size, model=TIED, **keywords):
    return oracle.train(oracle.Llama(start_weights(model)), in_steps(samples, size), **keywords)


@functools.cache
def clipped_steps(is_tied):
    return expected(parts.samples(24), 6, TIED if is_tied else UNTIED, limit=0.5)


@pytest.mark.parametrize(
    ("ranks", "batch_size", "accumulation", "changes"),
    [
        (0, 6, 1, {}),
        (0, 2, 3, {"enable_activation_checkpointing": True}),
        (0, 3, 2, {"loss": {"_component_": "torch.nn.CrossEntropyLoss"}}),
        (0, 3, 2, {"loss": POISONED}),  # A loss that is the user's own, and gets all logits.
        (1, 6, 1, {}),
        (2, 3, 1, {"ac_mode": "selective", "ac_option": 2, "fsdp_reshard_after_forward": False}),
        (2, 1, 3, {"model": UNTIED, "custom_sharded_layers": ["tok_embeddings", "output"]}),
        (2, 3, 1, {"compile": True}),
        (3, 2, 1, {}),
        (3, 1, 2, {"enable_activation_checkpointing": True}),
        (2, 6, 1, TP),
        (2, 3, 2, TP | {"model": UNTIED}),
        (4, 3, 1, TP | {"model": UNTIED}),
    ],
)
def test_clipped_steps_agree_with_the_oracle(tmp_path, ranks, batch_size, accumulation, changes):
    run = train(
        tmp_path,
        ranks=ranks,
        environment={"TORCH_COMPILE_BACKEND": "aot_eager"},
        dataset=data(24),
        batch_size=batch_size,
        gradient_accumulation_steps=accumulation,
        clip_grad_norm=0.5,
        **EVERYTHING | changes,
    )
    wanted = clipped_steps("model" not in changes)
    assert all(step["clip_factor"] < 1 for step in wanted)
    assert_agree(run.metrics, wanted, keys=["loss", "grad_norm", "clip_factor"])
    assert_agree(run.metrics, wanted, rel=3e-5)
    assert "loss=" in run.stderr
    assert "grad_norm=" in run.stderr


def test_a_batch_with_several_chunks_of_targets(tmp_path):
    samples = parts.samples(50)
    assert sum(label != -100 for sample in samples for label in sample["labels"]) > 2 * 256
    run = train(tmp_path, dataset=data(50), batch_size=50, **EVERYTHING)
    assert_agree(run.metrics, expected(samples, 50), keys=["loss", "grad_norm"])


def test_a_plan_with_sequence_parallelism(tmp_path):
    plan = {"tensor_parallel_plan": {"_component_": "parts.sequence_parallel_plan"}}
    loss = {"_component_": "torch.nn.CrossEntropyLoss"}
    rows = {"dataset": data(8, packed=True), "batch_size": 1, "model": UNTIED, "loss": loss}
    split, whole = train(tmp_path / "a", ranks=2, **TP | plan | rows), train(tmp_path / "b", **rows)
    assert_agree(split.metrics, whole.metrics)


@pytest.mark.parametrize("ranks", [0, 2])
def test_agrees_with_stock_on_clean_input(tmp_path, ranks):
    common = {"ranks": ranks, "checkpointer": file_start(tmp_path), "lr_scheduler": COSINE}
    common |= {"dataset": data(24), "batch_size": 2, "gradient_accumulation_steps": 2}
    common |= {"clip_grad_norm": 0.5, "shuffle": True, "epochs": 2}
    assert_agree(
        train(tmp_path / "ours", **common).metrics, train_stock(tmp_path / "stock", **common)
    )


def test_packing_gives_the_loss_of_the_samples_in_the_pack(tmp_path):
    packs = parts.dataset(None, packed=True, size=12)
    [step] = train(tmp_path, dataset=data(12, packed=True), batch_size=len(packs)).metrics
    assert_agree([step], expected(parts.samples(12), 12), keys=["loss", "grad_norm"])


@pytest.mark.parametrize(("ranks", "accumulation"), [(0, 2), (2, 1)])
def test_a_micro_batch_or_rank_with_no_targets(tmp_path, ranks, accumulation):
    layout = {"ranks": ranks, "batch_size": 2, "gradient_accumulation_steps": accumulation}
    run = train(tmp_path, dataset=data(8, masked=[2, 3]), **layout)
    assert_agree(
        run.metrics, expected(parts.samples(8, masked=[2, 3]), 4), keys=["loss", "grad_norm"]
    )


@pytest.mark.parametrize(
    "trouble",
    [
        {"dataset": data(12, masked=[4, 5, 6, 7])},
        {"dataset": data(12, masked=[4, 5, 6, 7]), "optimizer_in_bwd": True},
        {"dataset": data(12, poisoned=[7]), "loss": POISONED},
        {"dataset": data(12, poisoned=[7]), "loss": POISONED | {"factor": math.inf}},
        {"dataset": data(12, poisoned=[7]), "loss": POISONED | {"factor": 1e25}},
    ],
)
def test_a_skipped_step_is_counted_and_leaves_no_trace(tmp_path, trouble):
    run = train(tmp_path, ranks=2, batch_size=2, clip_grad_norm="inf", **trouble)
    assert [step["skipped_steps"] for step in run.metrics] == [0, 1, 1]
    samples = parts.samples(12)
    assert_agree(
        run.metrics[::2], expected(samples[:4] + samples[8:], 4), keys=["loss", "grad_norm"]
    )
    assert all(weight.isfinite().all() for weight in saved_weights(tmp_path).values())


def test_a_skipped_step_advances_the_schedule(tmp_path):
    run = train(tmp_path, dataset=data(16, masked=[0, 1, 2, 3]), lr_scheduler=COSINE)
    assert [step["lr"] for step in run.metrics] == pytest.approx([5e-4, 1e-3, 5e-4, 0])


def test_ten_bad_steps_end_the_run_with_an_error(tmp_path):
    run = attempt(tmp_path, dataset=data(12, poisoned=list(range(12))), batch_size=1, loss=POISONED)
    assert "10 steps in a row" in run.exit
    assert run.steps[-1] == 10
    assert not list(tmp_path.glob("epoch_*"))


def test_a_micro_batch_that_fills_no_step_is_left_out(tmp_path):
    run = train(tmp_path, dataset=data(5), batch_size=1, gradient_accumulation_steps=2, epochs=2)
    assert_agree(run.metrics, expected(parts.samples(4) * 2, 2), keys=["loss", "grad_norm"])
    assert run.stderr.count("leaves out 1 of 5") == 1


@pytest.mark.parametrize(("batch_size", "accumulation"), [(4, 1), (1, 4)])
def test_targets_are_counted_after_the_shift(tmp_path, batch_size, accumulation):
    layout = {"batch_size": batch_size, "gradient_accumulation_steps": accumulation}
    run = train(tmp_path, dataset=data(8, first_label=True), **layout)
    wanted = expected(parts.samples(8, first_label=True), 4)
    assert_agree(run.metrics, wanted, keys=["loss", "grad_norm"])


@pytest.mark.parametrize("ranks", [0, 2])
def test_optimizer_in_backward_makes_the_same_steps_and_metrics(tmp_path, ranks):
    common = {
        "ranks": ranks,
        "batch_size": 2,
        "lr_scheduler": COSINE,
        "log_noise_scale": bool(ranks),
    }
    fused = train(tmp_path / "fused", optimizer_in_bwd=True, **EVERYTHING, **common)
    assert_agree(fused.metrics, train(tmp_path / "plain", **EVERYTHING, **common).metrics, rel=1e-9)
    assert_same_weights(saved_weights(tmp_path / "fused"), saved_weights(tmp_path / "plain"))


def test_optimizer_in_backward_stops_before_saving_a_ruined_model(tmp_path):
    run = attempt(tmp_path, optimizer_in_bwd=True, dataset=data(12, poisoned=[11]), loss=POISONED)
    assert "step 3 is not finite" in run.exit
    assert not list(tmp_path.glob("epoch_*"))


def test_the_seed_chooses_the_order(tmp_path):
    losses = [
        [step["loss"] for step in train(tmp_path / str(n), shuffle=True, seed=seed).metrics]
        for n, seed in enumerate([1, 2, 1])
    ]
    assert losses[0] == losses[2] != losses[1]


def test_bfloat16_norm_is_that_of_the_float64_gradient_within_rounding(tmp_path):
    run = train(tmp_path, ranks=2, batch_size=2, dtype="bf16", **EVERYTHING)
    assert_agree(run.metrics, expected(parts.samples(12), 4), rel=0.02, keys=["loss", "grad_norm"])
    assert 0 < run.metrics[-1]["update_lost_fraction"] < 1


def test_tensorboard_holds_every_metric(tmp_path):
    logger = {"_component_": "torchtune.training.metric_logging.TensorBoardLogger"}
    logger |= {"log_dir": str(tmp_path / "board"), "organize_logs": False}
    common = {"clip_grad_norm": 1, "log_noise_scale": True, "dataset_val": data(3), **EVERYTHING}
    run = train(tmp_path, metric_logger=logger, **common)
    events = EventAccumulator(str(tmp_path / "board")).Reload()
    board = {
        tag: events.Tensors(tag)[-1].tensor_proto.float_val[0] for tag in events.Tags()["tensors"]
    }
    del run.metrics[-1]["samples_per_step"]
    assert board == pytest.approx(run.metrics[-1], rel=1e-6)


def test_the_profiler_writes_its_trace(tmp_path):
    profiler = {"_component_": "torchtune.training.setup_torch_profiler", "enabled": True}
    profiler |= {"wait_steps": 0, "warmup_steps": 1, "active_steps": 1, "num_cycles": 1}
    train(tmp_path, profiler=profiler | {"output_dir": str(tmp_path / "trace"), "xpu": False})
    assert list(tmp_path.glob("trace/iteration_2/*.json.gz"))


def _counted_run(config):
    """Our all-reduces, and our reads of any tensor that the model's computation produced."""
    from torch.overrides import TorchFunctionMode
    from torch.utils._pytree import tree_leaves
    from torch.utils.weak import WeakIdKeyDictionary

    from torchtune_gradnorm.monitor.reduce import kernels
    from torchtune_gradnorm.training import Trainer

    kernels._module_name = {}.get  # Torch's operations, which can be followed.
    counts, on_device, step = collections.Counter(), WeakIdKeyDictionary(), Trainer.step
    reads = ("cpu", "item", "tolist", "numpy", "__float__", "__int__", "__bool__", "nonzero")

    class AsIfOnDevice(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            caller = sys._getframe(1).f_globals["__name__"]
            tensors = [t for t in tree_leaves(args) if isinstance(t, torch.Tensor)]
            if any(t in on_device or t.requires_grad or hasattr(t, "placements") for t in tensors):
                if function.__name__ == "to" and caller.endswith("monitor.sample_losses"):
                    return result.clone()  # It does not wait, as test_gpu_path.py shows.
                if function.__name__ in reads:
                    counts["reads"] += caller.startswith("torchtune_gradnorm")
                    return result.clone() if function.__name__ == "cpu" else result
                for tensor in tree_leaves([result, args[0]]):
                    if isinstance(tensor, torch.Tensor):
                        on_device[getattr(tensor, "_local_tensor", tensor)] = True
                        on_device[tensor if tensor._base is None else tensor._base] = True
            return result

    def counting(name):
        collective = getattr(dist, name)

        def counted(*args, **kwargs):
            counts["collectives"] += sys._getframe(1).f_globals["__name__"].startswith("torchtune_")
            return collective(*args, **kwargs)

        setattr(dist, name, counted)

    for name in ("all_reduce", "all_gather", "all_gather_object", "broadcast", "barrier"):
        counting(name)
    found = []

    def counted_step(self, indices):
        counts.clear()
        with AsIfOnDevice():
            result = step(self, indices)
        found.append((counts["collectives"], counts["reads"]))
        return result

    Trainer.step = counted_step
    tune(["run", "full_finetune_distributed", "--config", config])
    return found


@pytest.mark.parametrize("layers", [1, 4])
def test_collectives_and_host_reads_a_step(tmp_path, layers):
    model = TIED | {"num_layers": layers}
    common = {"model": model, "batch_size": 1, "gradient_accumulation_steps": 2}
    common |= {"clip_grad_norm": 0.1, "log_layer_norms": True, "log_noise_scale": True}
    config = write_config(tmp_path, **common)
    assert launch(2, _counted_run, config)[0] == [(2, 1)] * 3
    config = write_config(
        tmp_path, log_optimizer_metrics=True, grad_stats_every_n_steps=2, **common
    )
    assert launch(2, _counted_run, config)[0] == [(2, 1), (3, 2), (2, 1)]
