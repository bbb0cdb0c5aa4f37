"""The recipes' step: its micro-batches, its prefetch, and going back in the middle of a run."""

import threading

import pytest
import torch
from omegaconf import OmegaConf

import oracle
import parts
from ranks import launch
from runs import (
    COSINE,
    EVERYTHING,
    LORA,
    ROOT,
    TIED,
    assert_agree,
    assert_same_weights,
    data,
    edited_recipe,
    in_steps,
    saved_weights,
    start_weights,
    timeless,
    train,
    tune,
    write_config,
)

GO_BACK = """
            if trainer.steps_done == 2 and not hasattr(run, "kept"):
                import copy
                run.kept = copy.deepcopy(trainer.state_dict())
            if trainer.steps_done == 5:
                trainer.load_state_dict(run.kept)
                for again in data.steps(epoch):
                    run.log(trainer.step(again))
                break
            run.log(trainer.step(indices))
"""


@pytest.mark.parametrize("ranks", [0, 2])
def test_a_trainer_goes_back_in_the_middle_of_a_run_and_repeats_itself(tmp_path, ranks):
    common = {"ranks": ranks, "batch_size": 2, "dataset": data(28, masked=[6, 7]), "shuffle": True}
    common |= {
        "model": TIED | {"attn_dropout": 0.2},
        "lr_scheduler": COSINE,
        "log_noise_scale": True,
    }
    recipe = edited_recipe(tmp_path, "            run.log(trainer.step(indices))\n", GO_BACK)
    twice, once = (
        train(tmp_path / "a", recipe, **common | EVERYTHING),
        train(tmp_path / "b", **common | EVERYTHING),
    )
    assert next(tmp_path.glob("a/gradnorm/*.jsonl")).read_text().count('"type":"start"') == 2
    assert (twice.steps, timeless(twice.metrics)) == (once.steps, timeless(once.metrics))
    assert_same_weights(saved_weights(tmp_path / "a"), saved_weights(tmp_path / "b"))


def test_a_step_takes_generated_micro_batches(tmp_path):
    rows = "__import__('parts').samples(12, 7)"
    generated = f"trainer.train_step([data.collate([{rows}[i]]) for i in indices])"
    run = train(tmp_path, edited_recipe(tmp_path, "trainer.step(indices)", generated))
    wanted = oracle.train(oracle.Llama(start_weights()), in_steps(parts.samples(12, 7), 4))
    assert_agree(run.metrics, wanted, keys=["loss", "grad_norm"])


def _reads_during_steps(config):
    """Each forward pass waits until another thread has read a sample of the next step."""
    from torchtune.modules import TransformerDecoder

    rows, read, seen = parts.samples(12), {n: threading.Event() for n in range(12)}, []

    class Rows(list):
        def __getitem__(self, index):
            if threading.current_thread() is not threading.main_thread():
                read[index].set()
            return super().__getitem__(index)

    def forward(module, _inputs):
        if isinstance(module, TransformerDecoder) and len(seen) < 2:
            seen.append(read[4 * len(seen) + 7].wait(20))

    parts.dataset = lambda tokenizer, size: Rows(rows)
    torch.nn.modules.module.register_module_forward_pre_hook(forward)
    return tune(["run", "full_finetune_single_device", "--config", config])[0], seen


def test_the_next_steps_samples_are_read_while_this_step_runs(tmp_path):
    assert launch(0, _reads_during_steps, write_config(tmp_path)) == [(None, [True, True])]


def test_a_dataset_that_serves_one_thread_only(tmp_path):
    run = train(tmp_path / "a", dataset={"_component_": "parts.InSqlite", "size": 12})
    assert timeless(run.metrics) == timeless(train(tmp_path / "b").metrics)


@pytest.mark.parametrize(
    ("name", "changes"), [("full_finetune", {}), ("lora_finetune", {"model": LORA})]
)
def test_a_recipe_copied_from_the_first_release_runs_and_gains_step_checkpoints(
    tmp_path, name, changes
):
    recipe, changes = (
        str(ROOT / f"tests/stored/recipes_0.1.0/{name}.py"),
        changes | {"batch_size": 3},
    )
    copied = train(tmp_path / "a", recipe, save_every_n_steps=3, **changes)
    assert timeless(copied.metrics) == timeless(train(tmp_path / "b", name, **changes).metrics)
    resumed = train(tmp_path / "a", recipe, resume_from_checkpoint=True, **changes)
    assert "Resuming after 0 of 1 epochs and 3 steps" in resumed.stderr
    assert timeless(resumed.metrics) == timeless(copied.metrics)


def _layer_passes(config):
    """How often each layer's attention runs, and how many graphs are compiled."""
    from torchtune.modules import MultiHeadAttention

    passes, graphs = [], []
    if OmegaConf.load(config).compile:
        torch._dynamo.register_backend(lambda graph, _: graphs.append(graph) or graph, "counting")
    else:
        torch.nn.modules.module.register_module_forward_pre_hook(
            lambda module, _: (
                passes.append(module) if isinstance(module, MultiHeadAttention) else None
            )
        )
    tune(
        ["run", "full_finetune_single_device", "--config", config],
        {"TORCH_COMPILE_BACKEND": "counting"},
    )
    return [passes.count(layer) for layer in dict.fromkeys(passes)], len(graphs)


@pytest.mark.parametrize(
    ("changes", "passes"),
    [
        ({}, [1, 1]),
        ({"enable_activation_checkpointing": True}, [2, 2]),
        ({"ac_mode": "selective", "ac_option": 2}, [1, 2]),
    ],
)
def test_checkpointed_layers_run_twice(tmp_path, changes, passes):
    assert (
        launch(0, _layer_passes, write_config(tmp_path, dataset=data(4), **changes))[0][0] == passes
    )


def test_compile_compiles_the_layers_and_the_loss(tmp_path):
    [(_, graphs)] = launch(0, _layer_passes, write_config(tmp_path, dataset=data(4), compile=True))
    assert graphs >= 2
