"""Accelerate's usual loop, on one process and on gloo ranks."""

import math
import os

import pytest
import torch
from test_commands import python_blocks
from test_lightning import LIMIT, ROWS, STEP, adamw, expected, loss_of, network
from torch.utils.data import DataLoader

from torchtune_gradnorm import GradMonitor

from ranks import launch
from runs import EVERYTHING, assert_agree, assert_same_weights, stored


def loop(folder, options, rows=ROWS[: 3 * STEP], resume=False):
    from accelerate import Accelerator

    accumulated = 4 // int(os.environ.get("WORLD_SIZE", 1))
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=accumulated)
    model = network()
    model, optimizer, batches = accelerator.prepare(
        model, adamw(model.parameters()), DataLoader(rows, batch_size=4)
    )
    if options is not None:
        monitor = GradMonitor(model, optimizer, output_dir=folder, **options)
        accelerator.register_for_checkpointing(monitor)
    if resume:
        accelerator.load_state(folder / "state")
    for batch in batches:
        with accelerator.accumulate(model):
            accelerator.backward(loss := loss_of(model, batch))
            optimizer.step() if options is None else monitor.step({"loss": loss})
            optimizer.zero_grad()
    accelerator.save_state(folder / "state")
    accelerator.wait_for_everyone()
    return model.state_dict()


def _loops(folder):
    spoiled = ROWS[: 2 * STEP].clone()
    spoiled[-1] = math.nan
    loop(folder / "clipped", EVERYTHING | {"clip_grad_norm": LIMIT, "log_activations": True})
    loop(folder / "resumed", {}, spoiled)
    weights = [
        loop(folder / "resumed", {}, ROWS[STEP : 3 * STEP], resume=True),
        loop(folder / "logged", EVERYTHING),
        loop(folder / "alone", None),
    ]
    os.chdir(folder)
    exec(*python_blocks("docs/accelerate.md"), {})
    return folder, *weights


def _alone(folder):
    return _loops(folder), _scaled_wrappers()


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return launch(0, _alone, tmp_path_factory.mktemp("one"))[0]


@pytest.fixture(scope="module", params=[1, 2])
def run(request, alone, tmp_path_factory):
    return alone[0] if request.param == 1 else launch(2, _loops, tmp_path_factory.mktemp("two"))[0]


def test_agrees_with_the_oracle(run):
    wanted = [{key.replace("net.", ""): v for key, v in step.items()} for step in expected()]
    assert_agree(stored(run[0] / "clipped").metrics, wanted)


def test_logging_changes_no_weight(run):
    assert_same_weights(*run[-2:])


def test_a_nan_is_skipped_and_still_counted_after_a_resume(run):
    folder, resumed, _, alone = run
    assert [step["skipped_steps"] for step in stored(folder / "resumed").metrics] == [0, 1, 1, 1]
    assert_same_weights(resumed, alone)


def test_the_docs_example(run):
    first, *_, last = stored(run[0] / "outputs/accelerate").metrics
    assert last["loss"] < first["loss"] / 2


def _scaled_wrappers():
    """Each wrapper's `step()` unscales and updates the scaler, whatever came before it."""
    from accelerate import Accelerator
    from lightning.fabric import Fabric
    from lightning.fabric.plugins import MixedPrecision

    def with_accelerate(scaler, optimizers):
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=1)
        accelerator.scaler = scaler
        return accelerator.prepare(*optimizers)

    def with_fabric(scaler, optimizers):
        precision = MixedPrecision("16-mixed", "cpu", scaler)
        return Fabric(accelerator="cpu", plugins=precision).setup_optimizers(*optimizers)

    results = []
    for wrap in (with_accelerate, with_fabric):
        model, scaler = network(), torch.amp.GradScaler("cpu")
        optimizers = wrap(scaler, [torch.optim.SGD(model[n].parameters(), 1) for n in (0, 2)])
        before = torch.nn.utils.parameters_to_vector(model.parameters())
        scaler.scale(loss_of(model, ROWS[:STEP])).backward()
        metrics = GradMonitor(model, optimizers, clip_grad_norm=LIMIT).step()
        change = torch.nn.utils.parameters_to_vector(model.parameters()) - before
        results.append([metrics["grad_norm"], change.norm().item()])
    return results


def test_several_wrapped_optimizers_are_each_unscaled_once(alone):
    assert alone[1] == [pytest.approx([expected()[0]["grad_norm"], LIMIT], rel=1e-5)] * 2
