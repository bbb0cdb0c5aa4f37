"""The examples of docs/parallelism.md, as torchrun would start them."""

import os
import re
import sys
from pathlib import Path

from ranks import launch

PAGE = Path(__file__).parent.parent / "docs/parallelism.md"


def _run_examples(folder):
    os.chdir(folder)
    os.environ["DS_ACCELERATOR"] = "cpu"
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    results = []
    for block in re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL):
        exec(block, names := {})
        results.append(names["metrics"])
    return results


def test_both_examples_log_all_stages_and_the_noise_scale(tmp_path):
    (torchs, deepspeeds), second_rank = launch(2, _run_examples, tmp_path)
    assert [torchs, deepspeeds] == second_rank
    common = {"loss", "grad_norm", "noise_scale/trace"}
    assert common | {f"l2_norm/grad/stage_{n}.0.bias" for n in (0, 1)} <= set(torchs)
    assert common | {f"l2_norm/grad/{n}.bias" for n in (0, 2)} <= set(deepspeeds)
    assert list(tmp_path.glob("outputs/board/*/events*"))
    assert list(tmp_path.glob("outputs/run/gradnorm/*.jsonl"))
