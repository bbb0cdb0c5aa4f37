import json
import shutil

import pytest
import torch
from torchtune import config, training

from torchtune_gradnorm.records.history import History
from torchtune_gradnorm.training.checkpoint.shards import saved_names

from ranks import on_ranks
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
    assert len(list(tmp_path.glob("gradnorm/*.jsonl"))) == 1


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
    folder, changes = tmp_path / "run", TWO_EPOCHS | {"checkpointer": file_start(tmp_path)}
    stock = train_stock(folder, **changes)
    on_ranks(1, _save_as_stocks_async_checkpoint, folder)
    for name in ("recipe_state", "epoch_0", "epoch_1"):
        shutil.rmtree(folder / name)
    assert_agree(train(folder, **changes, **RESUME).metrics, stock[6:])


def test_stocks_way_of_naming_the_files_works_unless_they_belong_to_another_epoch(tmp_path):
    changes = TWO_EPOCHS | {"checkpointer": file_start(tmp_path), "epochs": 3}
    override = "checkpointer.checkpoint_files=[epoch_{}/model-00001-of-00001.bin]".format
    whole = train(tmp_path / "ours", **changes)
    train_stock(tmp_path / "stock", **changes)
    for folder, wrong, words in [("ours", 2, "before epoch_2"), ("stock", 0, "belongs to epoch_1")]:
        assert (
            words
            in attempt(tmp_path / folder, overrides=[override(wrong)], **changes, **RESUME).exit
        )
        named = [override(1), "checkpointer.recipe_checkpoint=recipe_state/recipe_state.pt"]
        resumed = train(tmp_path / folder, overrides=named, **changes, **RESUME)
        assert_agree(resumed.metrics[-6:], whole.metrics[-6:])


SAVED_AT_4 = {"dataset": data(36), "save_every_n_steps": 4, "lr_scheduler": COSINE, "shuffle": True}


@pytest.mark.parametrize(("recipe", "model"), [("full_finetune", MODEL), ("lora_finetune", LORA)])
def test_a_checkpoint_from_the_middle_of_an_epoch_on_two_ranks_resumes_on_one_and_on_three(
    tmp_path, recipe, model
):
    changes = SAVED_AT_4 | EVERYTHING | {"model": model, "log_noise_scale": True, "batch_size": 1}
    whole = train(tmp_path, recipe, 2, gradient_accumulation_steps=3, **changes)
    weights, sizes = (
        saved_weights(tmp_path),
        [f.stat().st_size for f in tmp_path.glob("checkpoints/*/*.distcp")],
    )
    assert len(sizes) == 2
    assert max(sizes) < 1.2 * min(sizes)
    names = saved_names(tmp_path / "checkpoints/step_4")
    assert all("lora_" in name for name in names) if model is LORA else names == weights.keys()
    for ranks, accumulation in [(0, 6), (3, 2)]:
        resumed = train(
            tmp_path, recipe, ranks, gradient_accumulation_steps=accumulation, **changes, **RESUME
        )
        assert "Resuming after 0 of 1 epochs and 4 steps." in resumed.stderr
        assert_agree(resumed.metrics, whole.metrics, rel=1e-4, absolute=1e-7)
        assert_same_weights(saved_weights(tmp_path), weights, 1e-6)


@pytest.fixture(scope="module")
def lora_run(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("lora"), "lora_finetune", model=LORA, **SAVED_AT_4)
    return folder


@pytest.mark.parametrize(
    ("override", "words"),
    [
        (
            "batch_size=2",
            "global batch (batch_size x gradient_accumulation_steps x ranks) changed from 4 to 2",
        ),
        ("dataset.seed=1", "dataset changed from 36 samples with the digest"),
        ("dataset.size=40", "to 40 samples"),
        ("shuffle=False", "shuffle changed"),
        ("optimizer=torch.optim.Adam", "optimizer._component_ changed from AdamW to Adam"),
        ("optimizer.amsgrad=True", "optimizer.amsgrad changed from the default to True"),
        ("model.lora_alpha=12", "model.lora_alpha changed from 6 to 12"),
        ("checkpointer.seed=1", "the base weights of checkpointer changed"),
    ],
)
def test_a_resume_of_another_run_is_refused_by_name(lora_run, override, words):
    run = attempt(
        lora_run,
        "lora_finetune",
        overrides=[override],
        model=LORA,
        resume_from_checkpoint="auto",
        **SAVED_AT_4,
    )
    assert words in run.exit
    assert not (lora_run / "earlier").exists()


def test_an_edit_to_any_row_of_a_file_is_noticed(tmp_path):
    rows = [json.dumps({"prompt": "Count.", "answer": str(n)}) for n in range(3000)]
    (tmp_path / "rows.jsonl").write_text("\n".join(rows))
    dataset = {
        "_component_": "torchtune_gradnorm.datasets.jsonl_dataset",
        "data_files": str(tmp_path / "rows.jsonl"),
    }
    changes = {"dataset": dataset, "max_steps_per_epoch": 3, "save_every_n_steps": 2}
    train(tmp_path, **changes)
    (tmp_path / "rows.jsonl").write_text("\r\n".join(rows))
    train(tmp_path, overrides=["model.rope_base=500000"], **changes, **RESUME)  # Its default.
    (tmp_path / "rows.jsonl").write_text("\n".join(rows).replace('"1"', '"one"'))
    assert "dataset changed" in attempt(tmp_path, **changes, **RESUME).exit


def test_a_finished_run_has_nothing_left_to_resume(tmp_path):
    whole = train(tmp_path, save_every_n_steps=3)
    assert "ask for more" in attempt(tmp_path, **RESUME).exit
    again = train(tmp_path, resume_from_checkpoint="auto")
    assert (again.metrics, (tmp_path / "earlier").exists()) == (whole.metrics, False)
    assert train(tmp_path, epochs=2, **RESUME).steps == [1, 2, 3, 4, 5, 6]


def test_format_2_resumes_on_any_ranks(tmp_path):
    """`stored/format_2` is never to be written again either. It was saved on two ranks."""
    folder = shutil.copytree(ROOT / "tests/stored/format_2", tmp_path / "run")
    before, overrides = stored(folder), [f"output_dir={folder}", "resume_from_checkpoint=True"]
    resumed = train(
        folder,
        config=folder / "config.yaml",
        overrides=[*overrides, "gradient_accumulation_steps=2"],
    )
    assert "Resuming after 0 of 2 epochs and 2 steps." in resumed.stderr
    assert_agree(resumed.metrics[2:], before.metrics[2:], rel=1e-3)


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("batch_size=2", "the global batch changed"),
        ("optimizer=torch.optim.Adagrad", "only one of the two has betas"),
    ],
)
def test_format_1_refuses_what_it_can_tell_is_another_run(tmp_path, override, words):
    folder = shutil.copytree(ROOT / "tests/stored/format_1", tmp_path / "run")
    overrides = [f"output_dir={folder}", "resume_from_checkpoint=True", override]
    assert words in attempt(folder, config=folder / "config.yaml", overrides=overrides).exit
    (folder / "epoch_0/.gradnorm_run").write_text("a later run")
    assert (
        "overwritten"
        in attempt(folder, config=folder / "config.yaml", overrides=overrides[:2]).exit
    )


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


@pytest.mark.parametrize("schedule", [COSINE, None])
def test_a_resumed_run_takes_a_changed_learning_rate_and_says_so(tmp_path, schedule):
    common = TWO_EPOCHS | {"lr_scheduler": schedule}
    whole = train(tmp_path, **common)
    assert "warning" not in whole.stderr
    resumed = train(tmp_path, overrides=["optimizer.lr=1e-4"], **common | RESUME)
    assert "Using the config's optimizer.lr=0.0001, not the checkpoint's 0.001." in resumed.stderr
    assert resumed.stderr.count("Using the config's") == 1
    assert (tmp_path / "earlier/1/epoch_1").is_dir()
    rates = [[step["lr"] for step in run.metrics[6:]] for run in (whole, resumed)]
    assert rates[1] == pytest.approx([rate / 10 for rate in rates[0]])
