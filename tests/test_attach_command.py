"""`gradnorm attach` as users type it."""

import json
import os
import pty
import signal
import subprocess
import sys

import pytest
from test_commands import environment, shell
from test_hf import build_trainer, expected

from ranks import launch
from runs import assert_agree, stored

ATTACH = ["gradnorm", "attach"]

PROGRAM = """
import pickle, torch, transformers

def build(name):
    model, rows, settings = pickle.load(open("parts.pickle", "rb"))

    class Tool(transformers.Trainer):
        def train(self):
            print(f"train() of {name}")
            return super().train()

    collate = transformers.default_data_collator
    return Tool(model, transformers.TrainingArguments(name, **settings), collate, rows)

twice = build("unedited")
twice.train()
twice.args.output_dir = "again"
twice.train()

from torchtune_gradnorm.hf import attach
attach(own := build("own"), log_optimizer_metrics=True)
own.train()

broken = build("broken")
broken.model.lm_head.weight.data *= torch.nan
broken.train()
"""


def _save_parts(folder):
    """So that the program imports what a user's would, and none of the tests' modules."""
    import pickle

    trainer = build_trainer(folder)
    keys = "per_device_train_batch_size max_steps max_grad_norm logging_steps learning_rate"
    keys += " adam_epsilon lr_scheduler_type save_strategy train_sampling_strategy use_cpu"
    settings = {key: getattr(trainer.args, key) for key in keys.split()}
    batch = trainer.data_collator([trainer.train_dataset[n] for n in range(24)])
    rows = [{key: column[n] for key, column in batch.items()} for n in range(24)]
    parts = trainer.model, rows, settings | {"gradient_accumulation_steps": 2, "disable_tqdm": True}
    (folder / "parts.pickle").write_bytes(pickle.dumps(parts))


def test_each_trainer_on_each_rank_is_attached_once(tmp_path):
    launch(0, _save_parts, tmp_path)
    (tmp_path / "tool.py").write_text(PROGRAM)
    launcher = ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    keys = ["log_layer_norms=YES", "on_nonfinite_grad=Raise", "grad_stats_every_n_steps=1e0"]
    run = shell(*ATTACH, *keys, "--", *launcher, "tool.py", cwd=tmp_path)
    assert run.stdout.splitlines()[-1].startswith("error: The gradient of step 1 is not finite")
    assert run.returncode == 1

    wanted = expected(False)[0]
    gradient_keys = [key for key in wanted[0] if "grad" in key]
    assert_agree(stored(tmp_path / "unedited").metrics, wanted, keys=gradient_keys)
    ends = [stored(tmp_path / name).end["state"] for name in ("unedited", "again", "own", "broken")]
    assert ends == ["finished"] * 3 + ["failed"]
    assert run.stdout.count("train() of unedited") == 4
    own = stored(tmp_path / "own").start
    assert (own["log_optimizer_metrics"], own["log_layer_norms"]) == (True, False)
    assert run.stdout.count("does not get gradnorm attach's log_layer_norms") == 1


def test_the_command_runs_as_typed_with_its_own_sitecustomize_and_exit_code(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MINE = True")
    program = (
        "import json, sys, sitecustomize\n"
        "print(json.dumps([sys.argv[1:], sitecustomize.MINE, 'torch' in sys.modules, input()]))\n"
        "sys.exit(7)"
    )
    words = ["--", "a b", "$HOME; x=1", "--help", ""]
    given = environment()
    given["PYTHONPATH"] += f"{os.pathsep}{tmp_path}"
    command = [*ATTACH, "--", sys.executable, "-c", program, *words]
    run = subprocess.run(command, env=given, input="typed", text=True, capture_output=True)
    assert (run.returncode, json.loads(run.stdout)) == (7, [words, True, False, "typed"])
    assert run.stderr.startswith("warning: no Hugging Face Trainer trained")


@pytest.mark.parametrize(
    ("words", "status", "line"),
    [
        (["touch", "ran"], 2, "give the command after --"),
        (["log_layer_norms=1", "--"], 2, "give the command after --"),
        (["--log_layer_norms", "--", "touch", "ran"], 2, "give KEY=VALUE"),
        (["--", "./absent"], 127, "./absent: No such file"),
        (["clip_grad_norm=1", "--", "touch", "ran"], 2, "max_grad_norm"),
    ],
)
def test_slips_end_on_one_line_before_the_command_starts(tmp_path, words, status, line):
    run = shell(*ATTACH, *words, cwd=tmp_path)
    [printed] = run.stdout.splitlines()
    assert (run.returncode, line in printed, (tmp_path / "ran").exists()) == (status, True, False)


LISTENER = """
import signal, time
heard = {signal.SIGINT, signal.SIGUSR1}
signal.pthread_sigmask(signal.SIG_BLOCK, heard)
time.sleep(0.3)
print("ready", flush=True)
while True:
    print(signal.sigwait(heard).name, flush=True)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only there is a signal's sender known")
def test_signals_are_passed_on_and_ctrl_c_arrives_once():
    keyboard, terminal = pty.openpty()
    command = ["setsid", "--ctty", *ATTACH, "--", sys.executable, "-c", LISTENER]
    with subprocess.Popen(
        command, env=environment(), stdin=terminal, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            process.send_signal(signal.SIGSTOP)  # Two at once would merge into one.
            os.write(keyboard, b"\x03")
            assert process.stdout.readline() == "SIGINT\n"
            process.send_signal(signal.SIGCONT)
            for number in (signal.SIGUSR1, signal.SIGINT):
                process.send_signal(number)
                assert process.stdout.readline() == f"{number.name}\n"
            process.terminate()
            assert process.wait(20) == 128 + signal.SIGTERM
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
