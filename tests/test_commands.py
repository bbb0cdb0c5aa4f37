"""The commands as users type them, in processes of their own."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from torchtune_gradnorm.cli.tune import RECIPES

import oracle
import parts
from ranks import launch
from runs import ROOT, data, start_weights, stored, train, tune, write_config


def environment():
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return os.environ | {"PATH": path, "PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests'}"}


def shell(*command, cwd):
    return subprocess.run(
        command, cwd=cwd, env=environment(), text=True, timeout=200,
        stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
    )  # fmt: skip


def test_the_demo_and_its_report(tmp_path):
    launcher = ["tune", "run", "--nproc_per_node", "2", "full_finetune_distributed"]
    run = shell(*launcher, "--config", "gradnorm/demo", cwd=tmp_path)
    assert run.returncode == 0, run.stdout
    assert run.stdout.count("Running torchtune-gradnorm") == 1
    assert stored(tmp_path / "outputs/demo").metrics[-1]["val_loss"] < 0.3
    assert (
        "Sample 1234 is at fault"
        in shell("gradnorm", "report", "outputs/demo", cwd=tmp_path).stdout
    )


def test_a_refusal_under_the_launcher_ends_on_its_line(tmp_path):
    launcher = ["tune", "run", "--nproc_per_node", "2", "full_finetune_distributed"]
    run = shell(*launcher, "--config", "gradnorm/demo", "clip_grad_nrom=1", cwd=tmp_path)
    assert run.returncode == 1
    assert "Traceback" not in run.stdout
    assert run.stdout.splitlines()[-1] == (
        "error: clip_grad_nrom=1: there is no such key; use clip_grad_norm."
    )


def test_the_job_ends_when_one_rank_fails(tmp_path):
    source = (ROOT / "recipes/full_finetune.py").read_text()
    failing = "assert run.world.is_rank_zero or trainer.steps_done < 1, 'rank 1 fails'; run.log("
    (tmp_path / "failing.py").write_text(source.replace("run.log(", failing))
    config = write_config(tmp_path, batch_size=2)
    run = shell(
        "tune", "run", "--nproc_per_node", "2", "failing.py", "--config", config, cwd=tmp_path
    )
    assert run.returncode != 0
    assert "rank 1 fails" in run.stdout
    assert stored(tmp_path).steps == [1]


def test_other_programs_import_nothing_and_the_core_imports_torch_alone(tmp_path):
    program = (
        "import sys\n"
        "assert 'torchtune_gradnorm.import_hook' in sys.modules and 'torch' not in sys.modules\n"
        "sys.modules.update(dict.fromkeys(['numba', 'torchtune', 'torchao', 'omegaconf']))\n"
        "import torch, torchtune_gradnorm\n"
        "print(torchtune_gradnorm.get_total_norm(torch.tensor([3.0, 4.0])).item())"
    )
    assert shell(sys.executable, "-c", program, cwd=tmp_path).stdout.strip() == "5.0"


@pytest.mark.parametrize("is_on", [True, False])
def test_cp_gives_our_recipe_unless_switched_off(tmp_path, is_on):
    copy = ["cp", "lora_dpo_distributed", tmp_path / "copy.py"]
    launch(0, tune, copy, {"TORCHTUNE_GRADNORM": str(int(is_on))})
    assert ("torchtune_gradnorm" in (tmp_path / "copy.py").read_text()) == is_on


def _printed(arguments):
    import contextlib
    import io

    with contextlib.redirect_stdout(io.StringIO()) as out:
        tune(arguments)
    return out.getvalue()


def test_ls_and_cat():
    [listing], [config] = (launch(0, _printed, c) for c in (["ls"], ["cat", "gradnorm/demo"]))
    assert {"gradnorm/demo", "gradnorm/smollm2_135m", *RECIPES} <= set(listing.split())
    assert "on_grad_spike: skip" in config


def _with_stock_recipes_stubbed(arguments):
    import runpy

    runpy.run_path = lambda *_, **__: None
    return tune(arguments)


def test_a_stock_recipe_says_which_of_our_keys_it_ignores():
    stock = ["run", "generate", "--config", "generation"]
    assert launch(0, _with_stock_recipes_stubbed, stock) == [(None, "")]
    [(_, warning)] = launch(0, _with_stock_recipes_stubbed, [*stock, "clip_grad_norm=1"])
    assert "ignores clip_grad_norm" in warning


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["full_finetune"], "use full_finetune_distributed or full_finetune_single_device"),
        (["./absent.py"], "absent.py: no such recipe or file"),
        (["full_finetune_distributed", "--nproc_per_node", "2"], "before the recipe's name"),
        (["full_finetune_distributed", "nproc_per_node=2"], "before the recipe's name"),
        (["full_finetune_single_device", "clip_grad_norm=0"], "use a positive number"),
    ],
)
def test_slips_in_the_command_end_on_one_line(arguments, words):
    [(line, _)] = launch(0, tune, ["run", *arguments, "--config=gradnorm/demo"])
    assert words in line


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


def test_the_docs_own_metric_comes_out_global(tmp_path):
    launch(0, tune, ["cp", "full_finetune_distributed", tmp_path / "my_recipe.py"])
    [diff] = re.findall(r"```diff\n(.*?)```", (ROOT / "docs/recipes.md").read_text(), re.DOTALL)
    before, after = (
        "".join(line[1:] for line in diff.splitlines(True) if line[0] != sign) for sign in "+-"
    )
    assert sum(line[0] == "+" for line in diff.splitlines()) <= 3
    source = (tmp_path / "my_recipe.py").read_text()
    assert before in source
    (tmp_path / "my_recipe.py").write_text(source.replace(before, after))

    layout = {"ranks": 2, "batch_size": 15, "gradient_accumulation_steps": 2, "dataset": data(60)}
    [metrics] = train(tmp_path, str(tmp_path / "my_recipe.py"), **layout).metrics
    model = oracle.Llama(start_weights())
    scored = [model.at_targets(row["tokens"], row["labels"]) for row in parts.samples(60)]
    hits = [hit for logits, labels in scored for hit in (logits.argmax(1) == labels).tolist()]
    assert any(hits)
    assert metrics["accuracy"] == pytest.approx(sum(hits) / len(hits))


@pytest.mark.parametrize("page", ["README.md", "docs/python.md", "docs/noise-scale.md"])
def test_the_docs_python_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {}
    for block in python_blocks("docs/python.md")[:1] + python_blocks(page):
        exec(block, scope)
    assert scope["metrics"]["grad_norm"] > 0
