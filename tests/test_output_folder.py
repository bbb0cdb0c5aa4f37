"""No run destroys another, only sound state is saved, and a failing disk or logger is named."""

import datetime
import errno
import fcntl
import itertools
import os
import resource
import shutil
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
import torch.distributed as dist
from test_interruptions import WATCHED, has_steps, wait_for

import parts
from ranks import launch, start
from runs import (
    LORA,
    assert_same_weights,
    attempt,
    data,
    file_start,
    saved_weights,
    stored,
    timeless,
    train,
    train_stock,
    tune,
    write_config,
)

POISONED = {"_component_": "parts.PoisonedLoss"}
RESUME = {"resume_from_checkpoint": True}


def saved_steps(folder):
    return sorted(int(file.parent.name[5:]) for file in folder.glob("checkpoints/*/manifest.json"))


def run_with(folder, prepare, ranks=0, **changes):
    """Like `attempt`, with `prepare()` run in each rank first."""
    arguments = ["run", "full_finetune_distributed", "--config", write_config(folder, **changes)]
    results = launch(ranks, _prepared, prepare, arguments)
    return SimpleNamespace(
        **vars(stored(folder)), exit=results[0][0], stderr=results[0][1], extra=results[0][2]
    )


def _prepared(prepare, arguments):
    report = prepare()
    return (*tune(arguments), report and report())


def test_a_second_run_keeps_the_first_ones_weights_and_state(tmp_path):
    first = train(tmp_path, "lora_finetune", model=LORA, epochs=2)
    (tmp_path / "epoch_0/evaluation.txt").write_text("mine")
    weights = saved_weights(tmp_path, 1)
    second = train(tmp_path)
    assert "earlier" not in first.stderr
    assert f" KiB of earlier weights and state to {tmp_path / 'earlier/1'}." in second.stderr
    assert [file.name for file in tmp_path.glob("epoch_*/[!.]*")] == ["model-00001-of-00001.bin"]
    assert (tmp_path / "earlier/1/epoch_0/evaluation.txt").read_text() == "mine"
    assert_same_weights(saved_weights(tmp_path / "earlier/1", 1), weights)
    resumed = train(tmp_path / "earlier/1", "lora_finetune", model=LORA, epochs=2, **RESUME)
    assert timeless(resumed.metrics) == timeless(first.metrics[3:])

    assert "deleted" in train(tmp_path, overwrite_output_dir=True).stderr
    assert [folder.name for folder in (tmp_path / "earlier").iterdir()] == ["1"]


def test_stocks_weights_and_state_are_kept_too_but_not_by_a_run_that_is_refused(tmp_path):
    folder, changes = tmp_path / "run", {"checkpointer": file_start(tmp_path), "epochs": 2}
    train_stock(folder, **changes)
    assert "Invalid learning rate" in attempt(folder, overrides=["optimizer.lr=-1"], **changes).exit
    assert not (folder / "earlier").exists()
    train(folder, **changes)
    assert sorted(p.name for p in (folder / "earlier/1").iterdir()) == [
        "epoch_0",
        "epoch_1",
        "recipe_state",
    ]


def test_the_weights_that_a_run_starts_from_stay_where_they_are(tmp_path):
    train(tmp_path, epochs=2)
    base = file_start(tmp_path) | {"checkpoint_files": ["model-00001-of-00001.bin"]}
    assert (
        "save over"
        in attempt(tmp_path, checkpointer=base | {"checkpoint_dir": str(tmp_path / "epoch_0")}).exit
    )
    train(tmp_path, checkpointer=base | {"checkpoint_dir": str(tmp_path / "epoch_1")})
    assert (tmp_path / "epoch_1").is_dir()


def test_another_programs_checkpoint_is_kept_and_our_unfinished_one_is_not(tmp_path):
    for step, file in ((3, "theirs.pt"), (4, "unfinished")):
        (tmp_path / f"checkpoints/step_{step}").mkdir(parents=True)
        (tmp_path / f"checkpoints/step_{step}" / file).touch()
    train(tmp_path)
    assert list(tmp_path.rglob("step_*/*")) == [tmp_path / "earlier/1/checkpoints/step_3/theirs.pt"]


def _without_locks():
    fcntl.flock = MagicMock(side_effect=OSError(errno.ENOSYS, "Function not implemented"))


def test_a_file_system_without_locks_costs_a_warning(tmp_path):
    run = run_with(tmp_path, _without_locks)
    assert (run.exit, "has no file locks" in run.stderr) == (None, True)


def _hang_at_step_2():
    parts.Watched.at_step = lambda step, _: step == 2 and time.sleep(200)


def test_a_live_run_holds_its_folder_and_a_killed_one_cannot_resume_anothers_state(tmp_path):
    train(tmp_path, epochs=2)
    weights, other = saved_weights(tmp_path, 1), {"dataset": data(seed=1), "optimizer": WATCHED}
    shutil.rmtree(tmp_path / "gradnorm")
    arguments = ["run", "full_finetune_single_device", "--config", write_config(tmp_path, **other)]
    [(process, _)] = start(0, _prepared, _hang_at_step_2, arguments)
    try:
        wait_for(lambda: has_steps(tmp_path, 1), process.is_alive)
        assert "Another run is using" in attempt(tmp_path, ranks=2).exit
    finally:
        process.kill()
        process.join()
    assert stored(tmp_path).end is None
    assert "has no checkpoint" in attempt(tmp_path, **other, **RESUME).exit
    assert train(tmp_path, resume_from_checkpoint="auto", **other).steps == [1, 2, 3]
    assert_same_weights(saved_weights(tmp_path / "earlier/1", 1), weights)


def test_weights_that_are_not_finite_are_never_saved(tmp_path):
    overrides = [f"output_dir={tmp_path}", "optimizer.lr=1e39", "max_steps_per_epoch=5", "epochs=2"]
    run = attempt(tmp_path, config="gradnorm/demo", overrides=overrides)
    assert "is not finite, so these weights were not saved" in run.exit
    assert run.end["state"] == "failed"
    assert not [*tmp_path.glob("epoch_*"), *tmp_path.glob("checkpoints/*")]


def test_a_run_that_skips_every_step_fails(tmp_path):
    run = attempt(tmp_path, dataset=data(9, poisoned=list(range(9))), batch_size=1, loss=POISONED)
    assert "All 9 steps were skipped" in run.exit
    assert not list(tmp_path.glob("epoch_*"))


def _wreck_at_step_12():
    def wreck(step, optimizer):
        for parameter in optimizer.param_groups[0]["params"] if step == 12 else ():
            parameter.data.mul_(1e20)

    parts.Watched.at_step = wreck


@pytest.mark.parametrize(("changes", "sound"), [({}, 10), ({"save_every_n_steps": 1}, 11)])
def test_the_last_sound_state_stays_and_resumes(tmp_path, changes, sound):
    """The second epoch ends on eight non-finite steps, and step 12's own weights are wrecked."""
    changes = changes | {"dataset": data(10), "batch_size": 1, "epochs": 3, "optimizer": WATCHED}
    changes |= {"keep_last_n_checkpoints": 1}
    assert "10 steps in a row" in run_with(tmp_path, _wreck_at_step_12, **changes).exit
    assert saved_steps(tmp_path)[0] == sound
    resumed = train(tmp_path, **changes, **RESUME)
    assert "training went wrong around" in resumed.stderr
    assert timeless(resumed.metrics) == timeless(train(tmp_path / "whole", **changes).metrics)


def _cut_short(file):
    file.write_bytes(file.read_bytes()[:100])


def _flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        ("__0_0.distcp", _cut_short, "has 100 bytes"),
        ("__0_0.distcp", _flip_a_bit, "has changed"),
        ("rank_0.pt", os.remove, "is missing"),
        ("manifest.json", _cut_short, "is damaged"),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path, name, damage, words):
    changes = {"save_every_n_steps": 2, "dataset": data(28)}
    whole = train(tmp_path, **changes)
    assert saved_steps(tmp_path) == [4, 6]
    damage(file := tmp_path / "checkpoints/step_6" / name)
    resumed = train(tmp_path, **changes, **RESUME)
    assert f"warning: {file} {words}" in resumed.stderr
    assert "and 4 steps" in resumed.stderr
    assert timeless(resumed.metrics) == timeless(whole.metrics)

    for step in (4, 6):
        damage(tmp_path / f"checkpoints/step_{step}" / name)
    assert (
        f"Cannot resume, because {file} {words}"
        in attempt(tmp_path, resume_from_checkpoint="auto", **changes).exit
    )


@pytest.mark.parametrize("file", ["start/model.pt", "run/recipe_state/recipe_state.pt"])
def test_a_truncated_file_is_named(tmp_path, file):
    changes = {"checkpointer": file_start(tmp_path), "epochs": 2}
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    torch.save({"weight": torch.ones(1000)}, tmp_path / file)
    _cut_short(tmp_path / file)
    line = attempt(tmp_path / "run", resume_from_checkpoint="auto", **changes).exit
    assert f"Cannot read {tmp_path / file}, which is damaged or cut short" in line


def test_a_folder_that_cannot_be_written_is_refused_before_the_model_is_loaded(tmp_path):
    (tmp_path / "file").touch()
    line = attempt(
        tmp_path,
        overrides=[f"output_dir={tmp_path}/file/run"],
        checkpointer={"_component_": "pytest.fail"},
    ).exit
    assert f"Cannot write {tmp_path}/file/run: Not a directory" in line


def _nearly_full():
    shutil.disk_usage = lambda _: SimpleNamespace(total=1 << 30, free=2048)


def test_a_folder_without_room_or_that_the_ranks_do_not_share_is_refused_at_the_start(tmp_path):
    run = run_with(tmp_path, _nearly_full)
    assert ("has 2.0 KiB free" in run.exit, run.steps) == (True, [])
    line = attempt(tmp_path, ranks=2, output_dir=f"{tmp_path}/node_${{oc.env:RANK}}").exit
    assert "choose an output_dir that all nodes share" in line


def _room_for_the_state_or_the_weights():
    shutil.disk_usage = lambda _: SimpleNamespace(total=1 << 30, free=300_000)


def test_a_clock_save_leaves_room_for_the_weights(tmp_path):
    changes = {"save_every_n_minutes": 1e-9, "batch_size": 2}
    run = run_with(tmp_path, _room_for_the_state_or_the_weights, **changes)
    assert (run.exit, "a checkpoint and the trained weights need" in run.stderr) == (None, True)


def _limit_files(size=150_000):
    """The state, at three times the weights, then no longer fits."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def _limit_files_and_hurry(size=120_000):
    from torchtune_gradnorm.training.checkpoint import saver

    saver._LEAST_TIME_BETWEEN_CLOCK_SAVES = 0
    _limit_files(size)


def _limit_files_to_less_than_the_weights():
    parts.Watched.at_step = lambda *_: _limit_files(50_000)


@pytest.mark.parametrize("ranks", [0, 2])
def test_a_full_disk_costs_a_clock_save_only_a_warning(tmp_path, ranks):
    run = run_with(tmp_path, _limit_files_and_hurry, ranks, save_every_n_minutes=1e-9, batch_size=2)
    assert (run.exit, run.end["state"]) == (None, "finished")
    assert f"warning: Cannot write {tmp_path}/checkpoints/step_1: File too large" in run.stderr
    assert saved_weights(tmp_path)


def test_a_full_disk_is_named_when_a_save_that_was_asked_for_fails(tmp_path):
    run = run_with(tmp_path / "state", _limit_files, save_every_n_steps=2)
    assert f"Cannot write {tmp_path}/state/checkpoints/step_2: File too large" in run.exit
    run = run_with(tmp_path, _limit_files_to_less_than_the_weights, optimizer=WATCHED)
    assert run.exit.startswith(f"error: Cannot write {tmp_path}/epoch_0: ")
    assert "Make room there" in run.exit
    assert not list(tmp_path.glob("epoch_*"))


def _fail_to_export():
    from torchtune_gradnorm.demo import RandomStart

    RandomStart.save_checkpoint = lambda *_, **__: {}["lm_head"]


def test_a_failed_export_leaves_state_from_which_a_resume_exports(tmp_path):
    assert "KeyError: 'lm_head'" in run_with(tmp_path, _fail_to_export).exit
    train(tmp_path, **RESUME)
    train(tmp_path / "whole")
    assert_same_weights(saved_weights(tmp_path), saved_weights(tmp_path / "whole"))


def _slow_disk_and_fake_clock():
    """Each step takes a minute, and each save six seconds."""
    from torchtune_gradnorm.training.checkpoint import saver, shards

    now, saves, write = [0.0], [], shards.Shards.write
    saver.time = SimpleNamespace(monotonic=lambda: now[0])

    def slow_write(self, folder, ranks):
        now[0] += 6
        saves.append(int(folder.name[5:]))
        write(self, folder, ranks)

    def long_step(*_):
        time.sleep(0.1)  # For the commit, which winds the clock.
        now[0] += 60

    shards.Shards.write, parts.Watched.at_step = slow_write, long_step
    return lambda: saves


@pytest.mark.parametrize(
    ("changes", "first"),
    [({}, 30), ({"save_every_n_minutes": 1}, 1), ({"save_every_n_minutes": None}, None)],
)
def test_clock_saves_come_by_default_cost_under_two_percent_and_go_at_the_end(
    tmp_path, changes, first
):
    run = run_with(
        tmp_path,
        _slow_disk_and_fake_clock,
        dataset=data(32),
        batch_size=1,
        optimizer=WATCHED,
        **changes,
    )
    assert (run.extra or [None])[0] == first
    assert all(6 <= later - earlier <= 9 for earlier, later in itertools.pairwise(run.extra))
    assert len(run.extra) >= 4 or first != 1
    assert not (tmp_path / "checkpoints").exists()


def _note_syncs():
    events, fsync = [], os.fsync

    def noting(descriptor):
        fsync(descriptor)
        events.append(("sync", Path(f"/proc/self/fd/{descriptor}").resolve().name))

    os.fsync = noting
    sys.addaudithook(
        lambda event, args: (
            event == "os.rename" and events.append(("rename", str(args[1]).rpartition("/")[2]))
        )
    )
    return lambda: events


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_files_are_on_disk_before_they_count_and_no_folder_is_renamed(tmp_path):
    events = run_with(tmp_path, _note_syncs, save_every_n_steps=2).extra
    for file, marker in [
        ("__0_0.distcp", "manifest.json"),
        ("rank_0.pt", "manifest.json"),
        (".metadata", "manifest.json"),
        ("model-00001-of-00001.bin", ".complete"),
    ]:
        assert events.index(("sync", file)) < events.index(("rename", marker))
    assert not [
        name
        for kind, name in events
        if kind == "rename" and name.startswith(("epoch_", "step_", ".sav"))
    ]


def _impatient_ranks():
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=5))


def test_a_save_may_outlast_the_timeout_of_the_ranks(tmp_path):
    checkpointer = {
        "_component_": "parts.SlowStart",
        "model": "${model}",
        "output_dir": "${output_dir}",
    }
    assert run_with(tmp_path, _impatient_ranks, 2, checkpointer=checkpointer).exit is None


def test_training_outlives_its_logger_and_its_records(tmp_path):
    (tmp_path / "gradnorm").write_text("in the way")
    run = train(tmp_path, metric_logger={"_component_": "parts.BrokenLogger"})
    assert run.stderr.count("metric_logger failed (ConnectionError: the server is down)") == 1
    assert run.stderr.count("could not be written") == 1
    assert saved_weights(tmp_path)


def test_a_run_shorter_than_its_interval_logs_its_last_step(tmp_path):
    assert train(tmp_path, log_every_n_steps=10).steps == [3]
    assert next((tmp_path / "logs").glob("*.txt")).read_text().startswith("Step 3 | loss:")


def _fake_services():
    services = sys.modules["wandb"], sys.modules["mlflow"] = MagicMock(), MagicMock()
    services[1].active_run.side_effect = itertools.chain([None], itertools.repeat(MagicMock()))
    return lambda: [
        str(call)
        for service in services
        for call in service.mock_calls
        if call[0] in ("finish", "end_run")
    ]


@pytest.mark.parametrize(
    ("name", "changes", "first_call"),
    [
        ("WandBLogger", {}, "call.finish()"),
        ("WandBLogger", {"on_nonfinite_grad": "raise"}, "call.finish(exit_code=1)"),
        ("MLFlowLogger", {"on_nonfinite_grad": "raise"}, "call.end_run(status='FAILED')"),
    ],
)
def test_a_failed_run_is_marked_as_failed(tmp_path, name, changes, first_call):
    logger = {"_component_": f"torchtune.training.metric_logging.{name}"}
    run = run_with(
        tmp_path,
        _fake_services,
        metric_logger=logger,
        dataset=data(poisoned=[5]),
        loss=POISONED,
        **changes,
    )
    assert run.extra[0] == first_call
