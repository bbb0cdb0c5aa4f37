"""Signals and kills, after which a run must end as if nothing had happened."""

import itertools
import os
import random
import shlex
import signal
import subprocess
import sys
import time

import pytest
from test_commands import environment
from test_methods import METHODS

import parts
from ranks import launch, start
from runs import (
    COSINE,
    LORA,
    TIED,
    assert_same_weights,
    data,
    saved_weights,
    stored,
    timeless,
    train,
    tune,
    write_config,
)

WATCHED = {"_component_": "parts.Watched", "lr": 1e-3, "eps": 1e-4}


def assert_same_run(folder, whole_folder, epoch=0):
    run, whole = stored(folder), stored(whole_folder)
    assert (run.steps, timeless(run.metrics)) == (whole.steps, timeless(whole.metrics))
    assert (run.incidents, run.end) == (whole.incidents, {"state": "finished", "reason": None})
    assert_same_weights(saved_weights(folder, epoch), saved_weights(whole_folder, epoch))


def _signalled(arguments, signals, at_step, rank):
    def send(step, _optimizer):
        for number in signals if step == at_step and int(os.environ.get("RANK", 0)) == rank else ():
            signal.raise_signal(number)

    parts.Watched.at_step = send
    return tune(arguments)


@pytest.mark.parametrize(
    ("signals", "ranks", "at_step"),
    [
        ([signal.SIGTERM], 0, 8),
        ([signal.SIGINT], 0, 10),  # The last step, whose weights are not yet exported.
        ([signal.SIGUSR1, signal.SIGTERM, signal.SIGTERM], 2, 8),
    ],
)
def test_a_signal_to_any_rank_saves_the_step_and_says_how_to_resume(
    tmp_path, signals, ranks, at_step
):
    changes = {"optimizer": WATCHED, "lr_scheduler": COSINE, "model": TIED | {"attn_dropout": 0.2}}
    changes |= {"dataset": {"_component_": "parts.Augmented", "size": 40}, "shuffle": True}
    changes |= {"batch_size": 4 // max(ranks, 1), "log_noise_scale": True}
    train(tmp_path / "whole", ranks=ranks, **changes)
    folder = tmp_path / "my run"
    arguments = ["run", "full_finetune_distributed", "--config", write_config(folder, **changes)]
    results = launch(ranks, _signalled, arguments, signals, at_step, max(ranks - 1, 0))
    assert {code for code, _ in results} == {128 + signals[0]}
    said, _, command = results[0][1].splitlines()[-1].partition(" To resume: ")
    assert said == f"Stopped by {signals[0].name}, and saved step {at_step}."
    assert stored(folder).end == {"state": "interrupted", "reason": signals[0].name}
    assert stored(folder).start["planned_steps"] == 10

    assert {code for code, _ in launch(ranks, tune, shlex.split(command)[1:])} == {None}
    assert_same_run(folder, tmp_path / "whole")
    assert not (folder / "checkpoints").exists()


def test_a_second_ctrl_c_leaves_at_once(tmp_path):
    arguments = [
        "run",
        "full_finetune_single_device",
        "--config",
        write_config(tmp_path, optimizer=WATCHED),
    ]
    [(process, _)] = start(0, _signalled, arguments, [signal.SIGINT] * 2, 2, 0)
    process.join(60)
    assert (process.exitcode, stored(tmp_path).steps) == (130, [1])


def wait_for(condition, is_alive):
    deadline = time.monotonic() + 120
    while not condition():
        assert is_alive()
        assert time.monotonic() < deadline
        time.sleep(0.005)


def has_steps(folder, count):
    return any(
        file.read_text().count('"type":"metrics"') >= count
        for file in folder.glob("gradnorm/*.jsonl")
    )


def test_the_launcher_passes_slurms_warning_on_and_one_command_serves_the_requeued_job(tmp_path):
    changes = {"dataset": data(240), "batch_size": 1, "resume_from_checkpoint": "auto"}
    command = ["tune", "run", "--nproc_per_node", "2", "full_finetune_distributed"]
    command += ["--config", write_config(tmp_path, **changes)]
    job = subprocess.Popen(
        command, env=environment(), text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    try:
        wait_for(lambda: has_steps(tmp_path, 3), lambda: job.poll() is None)
    finally:
        job.send_signal(signal.SIGUSR1)
        output, _ = job.communicate(timeout=100)
    assert job.returncode == 128 + signal.SIGUSR1
    assert "Traceback" not in output
    assert output.splitlines()[-1].endswith(f"To resume: {shlex.join(command)}")
    assert 3 <= stored(tmp_path).steps[-1] < 120

    assert "Resuming after 0 of 1 epochs and" in train(tmp_path, ranks=2, **changes).stderr
    train(tmp_path / "whole", ranks=2, **changes)
    assert_same_run(tmp_path, tmp_path / "whole")


def _die_at_file_operation(arguments, number):
    """SIGKILL just before the `number`th change to the output folder after the first export."""
    changes, first_export = itertools.count(), arguments.pop()

    def count(event, details):
        changes_files = event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir")
        if changes_files and first_export.exists() and next(changes) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(count)
    return tune(arguments)


def test_a_kill_at_each_stage_of_a_save_loses_nothing(tmp_path):
    changes = {"recipe": "lora_finetune_single_device", "epochs": 3, "model": LORA, "batch_size": 6}
    changes |= {"keep_last_n_checkpoints": 1}
    train(tmp_path / "whole", **changes)
    for number in (3, 7, 9, 11, 13, 15, 18, 22):
        folder = tmp_path / str(number)
        arguments = ["run", changes["recipe"], "--config", write_config(folder, **changes)]
        with pytest.raises(EOFError):
            launch(
                0, _die_at_file_operation, [*arguments, folder / "epoch_0/adapter_model.pt"], number
            )
        train(folder, resume_from_checkpoint=True, **changes)
        for epoch in range(3):
            assert_same_run(folder, tmp_path / "whole", epoch)


RECIPES = {
    "full": (
        "full_finetune_distributed",
        {"model": TIED | {"attn_dropout": 0.1}, "dataset": data(48)},
    ),
    "lora": (
        "lora_finetune_distributed",
        {"model": LORA | {"lora_dropout": 0.1}, "dataset": data(48)},
    ),
    "dpo": (
        "lora_dpo_distributed",
        METHODS["lora dpo"][1]
        | {"dataset": {"_component_": "parts.preference_dataset", "size": 48}},
    ),
}
KINDS = list(itertools.product(RECIPES, (0, 2), ("SIGKILL", "SIGTERM"), (False, True)))


@pytest.mark.parametrize("seed", range(int(os.environ.get("KILL_TRIALS", 6))))
def test_a_kill_at_a_random_moment_loses_nothing(tmp_path, seed):
    method, ranks, name, in_background = KINDS[seed * 5 % len(KINDS)]  # Few trials then mix all.
    (recipe, changes), rng = RECIPES[method], random.Random(seed)
    changes = changes | {
        "epochs": 2,
        "batch_size": 4 // max(ranks, 1),
        "shuffle": True,
        "lr_scheduler": COSINE,
    }
    train(tmp_path / "whole", recipe, ranks, **changes)
    changes |= {
        "save_every_n_steps": 2,
        "enable_async_checkpointing": in_background,
        "resume_from_checkpoint": "auto",
    }
    started = start(ranks, tune, ["run", recipe, "--config", write_config(tmp_path, **changes)])
    processes, moment = [process for process, _ in started], rng.randrange(1, 19)
    try:
        wait_for(lambda: has_steps(tmp_path, moment), lambda: all(p.is_alive() for p in processes))
        time.sleep(rng.uniform(0, 0.04))
        os.kill(rng.choice(processes).pid, signal.Signals[name])
        for process in processes if name == "SIGTERM" else ():
            process.join(60)
    finally:
        for process in processes:
            process.kill()
            process.join()
    train(tmp_path, recipe, ranks, **changes)
    for epoch in range(2):
        assert_same_run(tmp_path, tmp_path / "whole", epoch)
