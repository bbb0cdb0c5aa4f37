"""Each sample's loss: its value, its store, its ranking, and the privacy of its text."""

import json
import math
import shutil
import sys

import numpy as np
import pytest
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from test_hf import build_trainer, run_trainer
from test_methods import METHODS, STILL
from test_verdicts import demo

from torchtune_gradnorm.analysis.samples import Ranking
from torchtune_gradnorm.cli import main
from torchtune_gradnorm.records.samples import SampleStore

import oracle
import parts
from ranks import launch
from runs import (
    assert_same_weights,
    data,
    in_steps,
    saved_weights,
    start_weights,
    stored,
    train,
)


def visits(folder):
    return SampleStore.beside(max(folder.glob("gradnorm/*.jsonl"))).read()


def assert_oracles(found, rows, epochs=1):
    """For weights that never change."""
    model = oracle.Llama(start_weights())
    assert np.bincount(found["index"]).tolist() == [epochs] * len(rows)
    for at, index in enumerate(found["index"]):
        logits, labels = model.at_targets(rows[index]["tokens"], rows[index]["labels"])
        losses = F.cross_entropy(logits.detach(), labels, reduction="none")
        assert found["targets"][at] == len(labels)
        wanted = [losses.mean(), losses.max() if len(labels) else math.nan]
        both = [found["loss"][at], found["max_loss"][at]]
        assert both == pytest.approx(list(map(float, wanted)), rel=1e-5, nan_ok=True)


@pytest.mark.parametrize(
    ("ranks", "packed", "loss"),
    [
        (0, False, "torchtune.modules.loss.CEWithChunkedOutputLoss"),
        (2, False, "torch.nn.CrossEntropyLoss"),
        (0, True, "parts.PoisonedLoss"),
        (2, True, "torchtune.modules.loss.CEWithChunkedOutputLoss"),
    ],
)
def test_each_rows_loss_is_the_oracles_once_an_epoch(tmp_path, ranks, packed, loss):
    rows = {"size": 18, "masked": [2, 3]}
    while packed and len(parts.dataset(None, packed, **rows)) % 2:  # So that all packs fill steps.
        rows["size"] += 1
    changes = {"optimizer": STILL, "batch_size": 1 if packed else 3, "shuffle": True, "epochs": 2}
    dataset = data(packed=packed, **rows)
    train(tmp_path, ranks=ranks, dataset=dataset, loss={"_component_": loss}, **changes)
    assert_oracles(visits(tmp_path), parts.samples(**rows), epochs=2)


@pytest.mark.parametrize("method", ["distillation", "lora dpo"])
def test_other_recipes_store_the_loss_of_the_labels_or_of_a_pair(tmp_path, method):
    recipe, changes = METHODS[method]
    run = train(tmp_path, recipe, **changes | {"overrides": ["optimizer.lr=0.01"]})
    found = visits(tmp_path)
    assert found["index"].tolist() == list(range(12))
    for step, metrics in zip(in_steps(np.arange(12), 4), run.metrics, strict=True):
        weights = None if "dpo" in method else found["targets"][step]
        mean = np.average(found["loss"][step], weights=weights)
        assert mean == pytest.approx(metrics.get("class_loss", metrics["loss"]), rel=1e-5)
    assert len(Ranking(found).top(20)) == 12


def test_it_changes_no_weight_and_can_be_turned_off(tmp_path):
    train(tmp_path / "on")
    train(tmp_path / "off", log_sample_losses=False)
    assert_same_weights(saved_weights(tmp_path / "on"), saved_weights(tmp_path / "off"))
    with pytest.raises(SystemExit, match="2"):
        main(["samples", str(tmp_path / "off")])


def test_a_resume_on_fewer_ranks_leaves_each_row_once(tmp_path):
    changes = {"dataset": data(24), "optimizer": STILL, "save_every_n_steps": 2}
    train(tmp_path, ranks=2, batch_size=2, **changes)
    shutil.rmtree(tmp_path / "checkpoints/step_6")
    with next(tmp_path.glob("gradnorm/*/rank_0.bin")).open("ab") as file:
        file.write(b"cut short")
    train(tmp_path, resume_from_checkpoint=True, **changes)
    assert_oracles(visits(tmp_path), parts.samples(24))


def test_a_rollback_drops_the_losses_of_the_steps_that_it_undid(tmp_path):
    overrides = ["optimizer=parts.Wrecking", "optimizer.at=[60]", "on_divergence=rollback"]
    run = demo(tmp_path, *overrides, "dataset.size=320", "save_every_n_steps=25")
    found = visits(tmp_path)
    assert np.bincount(found["index"]).max() == 1
    assert np.bincount(found["step"]).tolist() == [0] + [4] * len(run.steps)
    assert len(run.steps) < 80


def _trainers(folder):
    from transformers import DataCollatorWithFlattening

    from torchtune_gradnorm.hf import attach

    still = {"learning_rate": 0.0, "max_steps": 2, "train_sampling_strategy": "random"}
    rows = [{"input_ids": row["tokens"], "labels": row["labels"]} for row in parts.samples(16)]
    for name, changes in {
        "padded": {},
        "smoothed": {"label_smoothing_factor": 0.1},
        "flat": {},
    }.items():
        trainer = build_trainer(folder / name, **still | changes)
        trainer.train_dataset = parts.samples(16)
        if name == "flat":
            trainer.train_dataset, trainer.data_collator = rows, DataCollatorWithFlattening()
        attach(trainer)
        trainer.train()
    run_trainer(folder / "resumed", {}, save_strategy="steps", save_steps=2, bad={2: math.nan})
    run_trainer(folder / "resumed", {}, resume=str(folder / "resumed/checkpoint-2"), max_steps=4)


@pytest.mark.parametrize("ranks", [0, 2])
def test_the_trainer_stores_them_too_and_its_incidents_name_samples(tmp_path, ranks):
    launch(ranks, _trainers, tmp_path)
    for name in ("padded", "smoothed", "flat"):
        assert_oracles(visits(tmp_path / name), parts.samples(16))
    assert sorted(visits(tmp_path / "resumed")["index"]) == list(range(32))
    [incident] = stored(tmp_path / "resumed").incidents
    assert sorted(np.ravel(incident["samples"])) == list(range(8, 16))


def _trainer_without_logits(folder):
    from torchtune_gradnorm.hf import attach

    trainer, lines = build_trainer(folder), []
    forward = trainer.model.forward
    trainer.model.forward = lambda **batch: {"loss": forward(**batch).logits.square().mean()}
    attach(trainer)
    sys.modules["torchtune_gradnorm.monitor.journal"].logger.warning = lines.append
    trainer.train()
    return lines


def test_a_trainer_without_logits_says_so_once(tmp_path):
    [lines] = launch(0, _trainer_without_logits, tmp_path)
    assert sum("stores no sample's loss" in line for line in lines) == 1


def story_file(folder, bad):

    rows = []
    for index in range(600):
        rng = np.random.default_rng(index)
        answer = " ".join(rng.choice(["red", "green", "blue"], 8))
        rows.append({"question": "SECRET", "answer": bad.get(index, answer)})
    (folder / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\n\n" for row in rows))
    reader = "torchtune_gradnorm.datasets.jsonl_dataset"
    return {"_component_": reader, "data_files": str(folder / "rows.jsonl")}


@pytest.mark.parametrize("stores_text", [False, True])
def test_a_bad_row_is_found_with_its_line_and_its_text_stays_private(tmp_path, capsys, stores_text):
    dataset = story_file(tmp_path, {500: "<b>Zq#\x1b[2J@Xw%Kj!", 550: "red\x7f"})
    changes = {"loss": {"_component_": "parts.PoisonedLoss"}, "overrides": ["optimizer.lr=5e-3"]}
    folder = tmp_path / "run"
    run = train(folder, dataset=dataset, store_sample_text=stores_text, **changes)
    assert run.incidents[-1]["culprit"]["index"] == 550
    assert "far out in loss" in run.stderr
    main(["report", str(folder)])
    shared = [run.stderr, capsys.readouterr().out, (folder / "report.html").read_text()]
    shared.append(next(folder.glob("gradnorm/*.jsonl")).read_text())
    assert ["SECRET" in text for text in shared] == [stores_text] * 4
    assert ("rows.jsonl:1001" in shared[2], "<b>" in shared[2]) == (True, False)

    main(["samples", str(folder), "--json", "--top", "3"])
    first, *others = json.loads(capsys.readouterr().out)
    assert (first["index"], first["step"], first["line"], len(others)) == (500, 126, 1001, 2)
    main(["samples", str(folder)])
    assert "Zq#" in capsys.readouterr().out
    (tmp_path / "rows.jsonl").write_text("{}\n" * 2000)
    main(["samples", str(folder)])
    assert "it is gone or changed" in capsys.readouterr().out


def made_up(seed, batch, size=960):
    rng = np.random.default_rng(seed)
    steps = np.arange(size) // batch + 1
    loss = (0.5 + 4 * np.exp(-steps * batch / 100)) * rng.lognormal(0, 0.25, size)
    columns = {"index": rng.permutation(size), "step": steps, "targets": np.full(size, 9)}
    return columns | {"loss": loss, "max_loss": loss * rng.lognormal(1.5, 0.15, size)}


@settings(max_examples=30)
@given(st.integers(0, 999), st.sampled_from([1, 4, 32, 160]), st.integers(0, 959))
def test_a_hard_row_ranks_first_wherever_it_comes_and_early_rows_do_not(seed, batch, at):
    found = made_up(seed, batch)
    assert sum(suspect.step <= -(-96 // batch) for suspect in Ranking(found).top(20)) <= 10
    for column in ("loss", "max_loss"):
        found[column][at] *= 20
    [first] = Ranking(found).top(1)
    assert (first.index, first.is_far_out) == (found["index"][at], True)


def test_a_row_that_repeats_itself_ranks_first_and_a_merely_easy_one_does_not():
    found = made_up(0, 8)
    found["loss"][[300, 500]] /= 20
    found["max_loss"][500] /= 20
    ranked = [suspect.index for suspect in Ranking(found).top(10)]
    assert ranked[0] == found["index"][300]
    assert found["index"][500] not in ranked


def test_rows_are_not_blamed_for_bad_weights():
    found = made_up(0, 8)
    for column in ("loss", "max_loss"):
        found[column][400:416] *= 20
        found[column][900:] = np.nan
    assert Ranking(found).far_out == 0
    found["loss"][100] = np.nan
    assert Ranking(found).top(1)[0].index == found["index"][100]
