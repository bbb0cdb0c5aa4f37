"""The Lightning callback, with real Trainers on one process and on gloo ranks."""

import copy
import csv
import functools
import math
import os
import signal
from types import SimpleNamespace

import pytest
import torch
from test_commands import python_blocks
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from torchtune_gradnorm import DivergenceError, SettingError, read_metrics
from torchtune_gradnorm.analysis.verdict import verdict_on
from torchtune_gradnorm.records.history import History

import oracle
from ranks import launch
from runs import assert_agree, assert_same_weights, stored

ALL = dict.fromkeys(
    ("log_layer_norms", "log_optimizer_metrics", "log_noise_scale", "log_activations"), True
)
ROWS = torch.randn(400, 6, generator=torch.Generator().manual_seed(0))
STEP, LIMIT = 16, 0.5  # Rows in a step, four to a batch.


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 7), nn.Tanh(), nn.Linear(7, 2))


def loss_of(net, rows):
    return (net(rows) - 2 * rows[:, :2]).square().mean()


def adamw(parameters, **rest):
    return torch.optim.AdamW(parameters, **{"lr": 0.03, "eps": 1e-3} | rest)


@functools.cache
def expected(steps=3, limit=LIMIT):
    net, history = network().double(), []
    optimizer, named = adamw(net.parameters()), dict(net.named_parameters(prefix="net"))
    for rows in ROWS.double().split(STEP)[:steps]:
        optimizer.zero_grad()
        (loss := loss_of(net, rows)).backward()
        step = oracle.gradient_metrics({name: p.grad for name, p in named.items()})
        step["activations/rms/net.0"] = oracle.norm(net[0](rows)) / math.sqrt(7 * len(rows))
        before = copy.deepcopy(named)
        nn.utils.clip_grad_norm_(net.parameters(), limit)
        optimizer.step()
        step |= {f"l2_norm/update/{n}": oracle.norm(p - before[n]) for n, p in named.items()}
        history.append(step | {"loss": loss.item()})
    return history


def expected_noise(ranks):
    net, rows = network().double(), ROWS[:STEP].double()
    batches = [batch for rank in range(ranks) for batch in rows[rank::ranks].split(4)]
    sums = [torch.autograd.grad(4 * loss_of(net, b), [*net.parameters()]) for b in batches]
    return oracle.noise_terms([nn.utils.parameters_to_vector(s) for s in sums], [4] * 4)


def fit(
    folder, options=ALL, *, mode="ddp", bad=(), hooks=(), rows=ROWS, resume=None, package=None,
    optimizer=adamw, **arguments,
):  # fmt: skip
    """`bad` maps steps to factors on the last rank's loss, and `hooks` are the module's."""
    import lightning.pytorch

    from torchtune_gradnorm.lightning import GradMonitorCallback

    pl, ranks = package or lightning.pytorch, int(os.environ.get("LOCAL_WORLD_SIZE", 1))

    class Module(pl.LightningModule):
        def configure_model(self):
            self.net = network()
            if mode == "fsdp":
                for part in (self.net[0], self.net):
                    fully_shard(part, mesh=self.device_mesh["data_parallel"])

        def training_step(self, batch):
            self.log("own", float(self.global_step))
            factor = dict(bad).get(self.global_step + 1, 1) if self.global_rank == ranks - 1 else 1
            return None if factor is None else loss_of(self.net, batch) * factor

        def validation_step(self, batch):
            self.log("val_loss", loss_of(self.net, batch))

        def configure_optimizers(self):
            return optimizer(self.parameters())

    def loader(rows):
        return DataLoader(rows[int(os.environ.get("RANK", 0)) :: ranks], batch_size=4)

    settings = {
        "accelerator": "cpu", "devices": ranks, "max_steps": 3, "gradient_clip_val": LIMIT,
        "accumulate_grad_batches": 4 // ranks, "log_every_n_steps": 1, "limit_val_batches": 0,
        "use_distributed_sampler": False, "enable_checkpointing": False,
        "enable_progress_bar": False, "enable_model_summary": False,
        "logger": pl.loggers.CSVLogger(folder, name=None, version=""),
    }  # fmt: skip
    if mode == "fsdp":
        settings["strategy"] = pl.strategies.ModelParallelStrategy(ranks, 1)
    elif mode == "scaled":  # Lightning would make a loss scaler only on a GPU.
        scaler = torch.amp.GradScaler("cpu", init_scale=64, growth_interval=10)
        settings["plugins"] = pl.plugins.MixedPrecision("16-mixed", "cpu", scaler)
    callbacks = [] if options is None else [GradMonitorCallback(**options)]
    trainer = pl.Trainer(callbacks=callbacks, **settings | arguments)
    module = type("Module", (Module,), dict(hooks))()
    trainer.fit(module, loader(rows), loader(ROWS[-8:]), ckpt_path=resume)
    assert hasattr(module.net[0].weight, "placements") == (mode == "fsdp")
    trainer.save_checkpoint(folder / "last.ckpt")
    for callback in callbacks:  # Lightning has tied these to the module, which cannot be pickled.
        del callback.log, callback.log_dict
    return SimpleNamespace(
        folder=folder,
        weights={k: getattr(v, "_local_tensor", v) for k, v in module.state_dict().items()},
        scale=mode == "scaled" and scaler.get_scale(),
        callback_metrics=trainer.callback_metrics,
        callback=callbacks,  # It is pickled on its way back.
    )


PRECISIONS = {
    "ddp": {},
    "ddp bf16": {"precision": "bf16-mixed"},
    "ddp scaled": {"mode": "scaled"},
    "ddp scaled fused": {
        "mode": "scaled",
        "optimizer": functools.partial(adamw, fused=True),
        "gradient_clip_val": None,
    },
    "fsdp": {"mode": "fsdp"},
    "fsdp bf16": {"mode": "fsdp", "precision": "bf16-mixed"},
}
GUARDED = ["ddp", "ddp scaled", "ddp scaled fused", "fsdp"]
SKIPPING = {"on_grad_spike": "skip", "grad_spike_ratio": "3", "log_noise_scale": True}


def _common_cases(folder):
    runs = {}
    for name, keywords in PRECISIONS.items():
        runs[name] = fit(folder / name, **keywords)
        runs[f"{name} alone"] = fit(folder / f"{name} alone", None, **keywords)
    for name in GUARDED:
        # Each epoch is one step on the same rows, so a skipped step is as if it had not been.
        same, out = PRECISIONS[name] | {"rows": ROWS[:STEP]}, folder / f"{name} skip"
        trouble = same | {"options": SKIPPING | {"output_dir": out}, "bad": {2: math.nan, 20: 30}}
        fit(out, max_steps=18, **trouble)
        runs[f"{name} skip"] = fit(out, max_steps=21, resume=out / "last.ckpt", **trouble)
        fit(out := folder / f"{name} calm", None, max_steps=17, **same)
        runs[f"{name} calm"] = fit(out, None, max_steps=19, resume=out / "last.ckpt", **same)
    ours = ALL | {"clip_grad_norm": LIMIT}
    runs["our clip"] = fit(folder / "our clip", ours, gradient_clip_val=None)
    validating = {"limit_val_batches": 1.0, "max_epochs": 1, "max_steps": -1, "rows": ROWS[:56]}
    runs["validated"] = fit(folder / "validated", **validating)
    return runs


def _single_process_cases(folder):
    import pytorch_lightning

    from torchtune_gradnorm.lightning import GradMonitorCallback

    def error_of(name, *args, **keywords):
        with pytest.raises((SettingError, DivergenceError, SystemExit)) as caught:
            fit(folder / name, *args, **keywords)
        return str(caught.value)

    def stepping_twice(parameters):
        class Twice(torch.optim.SGD):
            def step(self, closure):
                closure()
                return super().step(closure)

        return Twice(parameters)

    def new_optimizer(module):
        if module.current_epoch == 1:
            module.trainer.strategy.setup_optimizers(module.trainer)

    def terminate(module, *_):
        if module.global_step == 1:
            os.kill(os.getpid(), signal.SIGTERM)

    runs = _common_cases(folder)
    runs["old package"] = fit(folder / "old package", package=pytorch_lightning)
    runs["seldom"] = fit(folder / "seldom", {}, max_steps=12, log_every_n_steps=5)
    runs["no loss"] = fit(folder / "no loss", mode="scaled", bad={2: None})
    renewing = {"hooks": {"on_train_epoch_start": new_optimizer}, "rows": ROWS[:32]}
    runs["new optimizer"] = fit(folder / "new optimizer", bad={1: math.nan}, **renewing)
    rising = dict.fromkeys(range(13, 25), 100)
    runs["errors"] = {
        "diverged": error_of("diverged", {"on_divergence": "Stop"}, bad=rising, max_steps=25),
        "terminated": error_of("terminated", hooks={"on_train_batch_end": terminate}),
        "gradient_clip_val clips too": error_of("x", {"clip_grad_norm": 1}),
        "accumulate_grad_batches=2": error_of("x", accumulate_grad_batches=1),
        "manual optimization": error_of(
            "x", {}, hooks={"automatic_optimization": False}, gradient_clip_val=None,
            accumulate_grad_batches=1,
        ),
        "several gradients in one step": error_of("x", {}, optimizer=stepping_twice),
        "exactly once": error_of("x", hooks={"optimizer_step": lambda *call: call[-1]()}),
        "set it in the Trainer": error_of("x", {"log_every_n_steps": 2}),
        "use log_layer_norms": error_of("x", {"log_layer_norm": True}),
    }  # fmt: skip
    strategy = pytorch_lightning.strategies.FSDPStrategy()
    with pytest.raises(SettingError, match="FSDPStrategy hides the gradients"):
        GradMonitorCallback().setup(SimpleNamespace(strategy=strategy), None, "fit")

    os.chdir(folder)
    scope = {}
    for block in python_blocks("docs/lightning.md"):
        exec(block, scope)
    return runs | {"docs": (folder / "outputs/lightning", scope["manual"].callback_metrics)}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return {
        1: launch(1, _single_process_cases, tmp_path_factory.mktemp("one"))[0],
        2: launch(2, _common_cases, tmp_path_factory.mktemp("two"))[0],
    }


on_ranks = pytest.mark.parametrize("ranks", [1, 2])


@on_ranks
@pytest.mark.parametrize("mode", [*PRECISIONS, "our clip"])
def test_agrees_with_the_oracle(runs, ranks, mode):
    history = stored(runs[ranks][mode].folder).metrics
    rel = 0.04 if "bf16" in mode else 4e-3 if "scaled" in mode else 1e-5
    assert_agree(history, expected(limit=math.inf if "fused" in mode else LIMIT), rel=rel)
    assert_agree(history[:1], [expected_noise(ranks)], rel=rel)


@on_ranks
@pytest.mark.parametrize("mode", PRECISIONS)
def test_logging_changes_no_weight(runs, ranks, mode):
    ours, alone = runs[ranks][mode], runs[ranks][f"{mode} alone"]
    assert_same_weights(ours.weights, alone.weights)
    assert ours.scale == alone.scale


@on_ranks
@pytest.mark.parametrize("mode", GUARDED)
def test_guards_skip_and_their_state_survives_a_resume(runs, ranks, mode):
    run = runs[ranks][f"{mode} skip"]
    records, is_scaled = stored(run.folder), "scaled" in mode
    assert [step["skipped_steps"] for step in records.metrics] == [0] + [1] * 18 + [2, 2]
    assert [i["step"] for i in records.incidents] == ([20] if is_scaled else [2, 20])
    assert is_scaled or records.incidents[0]["origin"]["rank"] == ranks - 1
    assert_same_weights(run.weights, runs[ranks][f"{mode} calm"].weights, is_scaled * 1e-3)
    assert run.callback[0].state_dict()["steps"] == 21


@on_ranks
def test_a_short_last_step_and_the_validation_loss_are_true_means(runs, ranks):
    run, net = runs[ranks]["validated"], network()
    net.load_state_dict({k.removeprefix("net."): v for k, v in run.weights.items()})
    last = read_metrics(run.folder)[-1]
    assert last["val_loss"] == pytest.approx(loss_of(net, ROWS[-8:]).item())
    assert stored(run.folder).start["planned_steps"] == last["step"] == 4
    net.load_state_dict({k.removeprefix("net."): v for k, v in runs[ranks]["ddp"].weights.items()})
    assert last["loss"] == pytest.approx(loss_of(net, ROWS[48:56]).item())


def test_loggers_get_our_metrics_at_lightnings_own_steps(runs):
    run = runs[1]["seldom"]
    with (run.folder / "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    norms = {int(row["step"]): float(row["grad_norm"]) for row in rows if row["grad_norm"]}
    assert [*norms] == [int(row["step"]) for row in rows if row["own"]] == [4, 9]
    assert norms == pytest.approx({n: expected(12)[n]["grad_norm"] for n in norms}, rel=1e-5)
    assert run.callback_metrics["grad_norm"] == pytest.approx(expected(12)[-1]["grad_norm"], 1e-5)
    records = stored(run.folder)
    assert (records.steps, records.start["clip_grad_norm"]) == ([5, 10, 12], LIMIT)


def test_the_older_package_a_step_without_a_loss_and_a_new_optimizer(runs):
    assert_agree(stored(runs[1]["old package"].folder).metrics, expected())
    _, idle, after = stored(runs[1]["no loss"].folder).metrics
    assert idle["grad_norm"] == idle["l2_norm/update/net.0.weight"] == 0 < after["grad_norm"]
    last = stored(runs[1]["new optimizer"].folder).metrics[-1]
    assert last["skipped_steps"] == 1
    # Adam's first step moves each weight by nearly the rate.
    assert last["l2_norm/update/net.2.bias"] == pytest.approx(0.03 * math.sqrt(2), rel=0.05)


def test_each_way_to_end_is_recorded(runs):
    folder = runs[1]["ddp"].folder.parent
    ends = {name: History.load(folder / name) for name in ("seldom", "diverged", "terminated")}
    assert [(run.state, verdict_on(run).name) for run in ends.values()] == [
        ("finished", "healthy"),
        ("failed", "diverged"),
        ("interrupted", "unknown"),
    ]


def test_refusals_name_their_fix(runs):
    for words, line in runs[1]["errors"].items():
        assert words in line or words == "terminated"


def test_the_docs_examples(runs):
    folder, manual = runs[1]["docs"]
    assert verdict_on(History.load(folder)).name == "healthy"
    assert manual["grad_norm"] > 0
