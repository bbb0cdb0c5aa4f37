import itertools
import os
import random
import shutil
import signal
import sys
import time

import pytest
import torch
from torchtune import config, training

from torchtune_gradnorm.report.history import History

from ranks import launch, on_ranks, start
from runs import (
    COSINE,
    EVERYTHING,
    LORA,
    ROOT,
    TP_PLAN,
    UNTIED,
    assert_agree,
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
from runs import TIED as MODEL

TWO_EPOCHS = {"epochs": 2, "batch_size": 2, "lr_scheduler": COSINE, "clip_grad_norm": 0.5}
EIGHT_BIT = {"_component_": "torchao.optim.AdamW8bit", "block_size": 32}
RESUME = {"resume_from_checkpoint": True}


@pytest.mark.parametrize(
    ("ranks", "changes"),
    [
        (0, {"seed": None}),
        (2, {"enable_async_checkpointing": True}),
        (
            2,
            {
                "optimizer_in_bwd": True,
                "clip_grad_norm": None,
                "enable_activation_checkpointing": True,
            },
        ),
        (4, {"tensor_parallel_dim": 2, "tensor_parallel_plan": TP_PLAN, "model": UNTIED}),
        (0, {"optimizer": EIGHT_BIT}),
        (
            2,
            {
                "optimizer": EIGHT_BIT,
                "model": UNTIED | {"vocab_size": 512},
            },
        ),
    ],
)
def test_a_resumed_run_logs_what_the_whole_run_logs(tmp_path, ranks, changes):
    changes = {"model": MODEL | {"attn_dropout": 0.1}, "shuffle": True} | TWO_EPOCHS | changes
    changes |= {"log_noise_scale": True, "log_every_n_steps": 2, "dataset": data(20, masked=[1])}
    changes |= {"environment": {"TORCHDYNAMO_DISABLE": "1"}} | EVERYTHING
    whole, weights = train(tmp_path, ranks=ranks, **changes), saved_weights(tmp_path, 1)
    shutil.rmtree(tmp_path / "epoch_1")
    resumed = train(tmp_path, ranks=ranks, **changes, **RESUME)
    assert (resumed.steps, timeless(resumed.metrics)) == (whole.steps, timeless(whole.metrics))
    assert_same_weights(saved_weights(tmp_path, 1), weights)
    assert len(list(tmp_path.glob("gradnorm/*"))) == 1


def test_resumes_on_another_number_of_ranks(tmp_path):
    whole = train(tmp_path, ranks=2, **TWO_EPOCHS)
    resumed = train(tmp_path, gradient_accumulation_steps=2, **TWO_EPOCHS, **RESUME)
    assert_agree(resumed.metrics, whole.metrics)


@pytest.mark.parametrize(
    ("recipe", "ranks", "changes"),
    [
        ("full_finetune", 0, {}),
        ("full_finetune", 2, {}),
        (
            "full_finetune",
            2,
            {"optimizer_in_bwd": True, "clip_grad_norm": None, "lr_scheduler": None},
        ),
        ("lora_finetune", 0, {"model": LORA, "epochs": 2}),
    ],
)
def test_resumes_stocks_checkpoints(tmp_path, recipe, ranks, changes):
    changes = TWO_EPOCHS | {"checkpointer": file_start(tmp_path)} | changes
    changes |= {"recipe": recipe, "ranks": ranks, "enable_activation_checkpointing": True}
    folder = tmp_path / "run"
    stock = train_stock(folder, **changes)
    resumed = train(folder, **changes, **RESUME)
    assert resumed.steps == list(range(len(stock) // 2 + 1, len(stock) + 1))
    if recipe == "lora_finetune":
        # On a CPU stock merges the adapters into its live model when it saves, and so goes wrong.
        first = train(tmp_path / "base", **changes).metrics[0]["loss"]
        assert first > resumed.metrics[0]["loss"] > stock[len(stock) // 2]["loss"]
    else:
        assert_agree(resumed.metrics, stock[len(stock) // 2 :])


def _save_as_stocks_async_checkpoint(folder):
    from omegaconf import DictConfig

    state = torch.load(folder / "recipe_state/recipe_state.pt")
    model = config.instantiate(DictConfig(MODEL))
    model.load_state_dict(saved_weights(folder))
    optimizer = torch.optim.AdamW(model.parameters())
    optimizer.load_state_dict(state["optimizer"])
    progress = {
        key: state[key] for key in ("seed", "epochs_run", "total_epochs", "max_steps_per_epoch")
    }
    contents = progress | {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    training.DistributedCheckpointer(folder, folder).save_checkpoint(contents, epoch=0)


def test_resumes_stocks_sharded_checkpoints(tmp_path):
    whole = train(tmp_path, **TWO_EPOCHS)
    on_ranks(1, _save_as_stocks_async_checkpoint, tmp_path)
    for name in ("recipe_state", "epoch_0", "epoch_1", "gradnorm"):
        shutil.rmtree(tmp_path / name)
    assert timeless(train(tmp_path, **TWO_EPOCHS, **RESUME).metrics) == timeless(whole.metrics[6:])


def test_named_files_are_honoured_unless_they_belong_to_another_epoch(tmp_path):
    changes = TWO_EPOCHS | {"checkpointer": file_start(tmp_path), "epochs": 3}
    whole = train(tmp_path / "run", **changes)
    override = "checkpointer.checkpoint_files=[epoch_{}/model-00001-of-00001.bin]".format
    right, wrong = (
        attempt(tmp_path / "run", overrides=[override(n)], **changes, **RESUME) for n in (1, 0)
    )
    assert (right.exit, timeless(right.metrics)) == (None, timeless(whole.metrics))
    assert "belongs to epoch_1" in wrong.exit


def test_refuses_a_state_whose_weights_a_later_run_overwrote(tmp_path):
    train(tmp_path, **TWO_EPOCHS)
    train(tmp_path, epochs=1)
    assert "overwritten" in attempt(tmp_path, **TWO_EPOCHS, **RESUME).exit


def test_a_save_destroys_nothing_else(tmp_path):
    train(tmp_path, "lora_finetune", model=LORA)
    (tmp_path / "epoch_0/evaluation.txt").write_text("mine")
    base = file_start(tmp_path) | {"checkpoint_dir": str(tmp_path / "epoch_0")}
    assert "save over" in attempt(tmp_path, "lora_finetune", model=LORA, checkpointer=base).exit

    (tmp_path / "epoch_0/model-00002-of-00002.bin").write_text("an earlier model's")
    whole = train(tmp_path, **TWO_EPOCHS)
    assert timeless(train(tmp_path, **TWO_EPOCHS, **RESUME).metrics) == timeless(whole.metrics)
    assert (tmp_path / "epoch_0/evaluation.txt").read_text() == "mine"


def test_format_1_opens_and_resumes(tmp_path):
    """`stored/format_1` was written by the first release, and is never to be written again."""
    folder = tmp_path / "run"
    shutil.copytree(ROOT / "tests/stored/format_1", folder)
    history, before = History.load(folder), stored(folder)
    assert (history.last_step, history.incidents[0].culprit["index"]) == (6, 1)
    overrides = [f"output_dir={folder}", "resume_from_checkpoint=True"]
    resumed = train(folder, config=folder / "config.yaml", overrides=overrides)
    assert resumed.steps == before.steps
    assert_agree(resumed.metrics[4:], before.metrics[4:], rel=1e-3)


def _die_at_file_operation(arguments, number):
    """SIGKILL just before the `number`th change to the checkpoints of the second save."""
    changes, first_save = itertools.count(), arguments.pop()

    def count(event, details):
        changes_files = event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir")
        is_second_save = changes_files and ".sav" in str(details) and first_save.exists()
        if is_second_save and next(changes) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(count)
    return tune(arguments)


def _assert_resumes(folder, whole, weights, **changes):
    History.load(folder)
    resumed = train(folder, **changes, **RESUME)
    assert timeless(resumed.metrics) == timeless(whole.metrics)
    assert_same_weights(saved_weights(folder, changes["epochs"] - 1), weights)


def test_a_kill_at_each_stage_of_a_save_loses_nothing(tmp_path):
    changes = {"recipe": "lora_finetune_single_device", "epochs": 3, "model": LORA, "batch_size": 6}
    whole, weights = train(tmp_path / "whole", **changes), saved_weights(tmp_path / "whole", 2)
    for number in (0, 5, 7, 8, 9, 10, 11, 13):
        folder = tmp_path / str(number)
        arguments = ["run", changes["recipe"], "--config", write_config(folder, **changes)]
        with pytest.raises(EOFError):
            launch(
                0,
                _die_at_file_operation,
                [*arguments, folder / "recipe_state/recipe_state.pt"],
                number,
            )
        _assert_resumes(folder, whole, weights, **changes)


@pytest.mark.parametrize("seed", range(int(os.environ.get("KILL_TRIALS", 1))))
def test_a_kill_at_a_random_moment_loses_nothing(tmp_path, seed):
    changes = {
        "epochs": 25,
        "batch_size": 6,
        "shuffle": True,
        "enable_async_checkpointing": seed % 2,
    }
    whole = train(tmp_path / "whole", ranks=2, **changes)
    arguments = ["run", "full_finetune_distributed", "--config", write_config(tmp_path, **changes)]
    ranks = start(2, tune, arguments)
    while not (tmp_path / "recipe_state/recipe_state.pt").exists():
        assert all(process.is_alive() for process, _ in ranks)
        time.sleep(0.005)
    time.sleep(random.Random(seed).uniform(0, 0.8))
    for process, _ in ranks:
        process.kill()
        process.join()
    _assert_resumes(tmp_path, whole, saved_weights(tmp_path / "whole", 24), ranks=2, **changes)


@pytest.mark.parametrize("schedule", [COSINE, None])
def test_a_resumed_run_takes_a_changed_learning_rate_and_says_so(tmp_path, schedule):
    common = TWO_EPOCHS | {"lr_scheduler": schedule}
    whole = train(tmp_path, **common)
    assert "warning" not in whole.stderr
    resumed = train(tmp_path, overrides=["optimizer.lr=1e-4"], **common | RESUME)
    assert "Using the config's optimizer.lr=0.0001, not the checkpoint's 0.001." in resumed.stderr
    assert resumed.stderr.count("Using the config's") == 1
    assert f"will save over the earlier weights in {tmp_path / 'epoch_1'}" in resumed.stderr
    rates = [[step["lr"] for step in run.metrics[6:]] for run in (whole, resumed)]
    assert rates[1] == pytest.approx([rate / 10 for rate in rates[0]])
