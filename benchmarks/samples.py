"""Spoil 5% of GSM8K's rows in seven ways, train SmolLM2 with default settings, and rank them.

python benchmarks/samples.py gsm8k.jsonl
python benchmarks/samples.py --scale 10000000   # `gradnorm samples` on that many made-up visits
"""

import argparse
import base64
import codecs
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from torchtune_gradnorm.analysis.samples import Ranking
from torchtune_gradnorm.records.samples import VISIT, SampleStore
from torchtune_gradnorm.records.writer import RecordWriter

SPANISH = "Primero sumamos las cantidades y luego restamos lo que se ha gastado. La respuesta es"
SPOILERS = {
    "another row's answer": lambda text, other, rng: other,
    "base64": lambda text, other, rng: base64.b64encode(text.encode()).decode()[:200],
    "shuffled words": lambda text, other, rng: " ".join(
        rng.sample(words := text.split(), len(words))
    ),
    "another language": lambda text, other, rng: f"{SPANISH} {text.split()[-1]}.",
    "a repeated word": lambda text, other, rng: " ".join([rng.choice(text.split())] * 40),
    "cut short": lambda text, other, rng: text[: len(text) // 5],
    "a wrong encoding": lambda text, other, rng: codecs.encode(text, "rot13"),
}


def spoil(rows, seed):
    rng, kinds = random.Random(seed), {}
    for number, index in enumerate(rng.sample(range(len(rows)), len(rows) // 20)):
        kinds[index] = list(SPOILERS)[number % len(SPOILERS)]
        answer = SPOILERS[kinds[index]](rows[index]["answer"], rng.choice(rows)["answer"], rng)
        rows[index] = rows[index] | {"answer": answer}
    return kinds


def find_spoiled(data, size, seed, folder):
    from common import row, run_recipe, silenced, smollm2

    rows = random.Random(seed).sample(list(map(json.loads, data.read_text().splitlines())), size)
    kinds = spoil(rows, seed)
    (folder / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    overrides = [f"model_dir={smollm2()}", f"dataset.data_files={folder}/rows.jsonl"]
    with silenced():
        run_recipe(
            "full_finetune_single_device",
            "gradnorm/smollm2_135m",
            f"output_dir={folder}",
            *overrides,
        )
    ranked = Ranking(SampleStore.beside(max(folder.glob("gradnorm/*.jsonl"))).read()).top(size)
    clean = [suspect for suspect in ranked if suspect.index not in kinds]
    print("| Spoiled by | Rows | Outranks a clean row | Far out |\n|---|---|---|---|")
    for kind in [*SPOILERS, None]:
        own = [s for s in ranked if s.index in kinds and kind in (None, kinds[s.index])]
        wins = np.mean([spoiled.score > other.score for spoiled in own for other in clean])
        row(kind or "all", len(own), f"{wins:.1%}", sum(s.is_far_out for s in own))
    row("nothing", len(clean), "", sum(s.is_far_out for s in clean))
    print("\nThe ten worst unspoiled rows:")
    for suspect in clean[:10]:
        print(f"{suspect.score:.1f} {rows[suspect.index]}")


def time_at_scale(size, folder, ranks=8):
    RecordWriter(folder, "run").write("start", 0, {})
    store, rng = SampleStore.of_run(folder, "run"), np.random.default_rng(0)
    for rank in range(ranks):
        visits = np.zeros(size // ranks, VISIT)
        visits["index"], visits["targets"] = np.arange(rank, size, ranks)[: len(visits)], 100
        visits["step"] = np.arange(len(visits)) // 4 + 1
        visits["loss"], visits["max_loss"] = rng.lognormal([[0], [2]], 0.3, (2, len(visits)))
        store.begin(1, rank, ranks, [])
        store.append(rank, visits)
    started = time.perf_counter()
    subprocess.run([Path(sys.executable).with_name("gradnorm"), "samples", folder], check=True)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
    print(f"{size:,} samples: {time.perf_counter() - started:.1f} s, {peak:.0f} MiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--rows", type=int, default=420)
    parser.add_argument("--seed", type=int, default=2)
    parser.add_argument("--scale", type=int)
    parser.add_argument("--keep", type=Path, help="an output_dir for the run")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        (folder := args.keep or Path(temporary)).mkdir(exist_ok=True)
        if args.scale:
            time_at_scale(args.scale, folder)
        else:
            find_spoiled(args.data, args.rows, args.seed, folder)
