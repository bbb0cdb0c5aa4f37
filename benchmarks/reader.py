"""The time and memory that one rank needs to read a large data file.

python benchmarks/reader.py gsm8k.jsonl --rows 1000000
"""

import argparse
import itertools
import json
import random
import resource
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

from torchtune_gradnorm.data_files import row_texts
from torchtune_gradnorm.datasets import jsonl_dataset
from torchtune_gradnorm.tokenizer import ChatMLTokenizer
from torchtune_gradnorm.training.data.row_checks import check_rows

from common import smollm2


def resident_mib():
    """Now and at the peak. Linux only."""
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
    return pages * resource.getpagesize() / 2**20, peak


def write(path, source, rows, layout):
    """The source's rows again and again. Its repeats lie too far apart to compress."""
    repeated = itertools.cycle(map(json.loads, source.read_text().splitlines()))
    with path.open("w") as file:
        for number, row in zip(range(rows), repeated, strict=False):
            if layout == "lines":
                print(json.dumps(row), file=file)
            else:
                text = json.dumps(row, indent=1 if layout == "array" else None)
                file.write(("," if number else "[") + "\n" * (layout == "array") + text)
        file.write("]" * (layout != "lines"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--layout", choices=("lines", "array", "one-line"), default="lines")
    parser.add_argument("--packed", action="store_true")
    args = parser.parse_args()
    tokenizer = ChatMLTokenizer(f"{smollm2()}/tokenizer.json", max_seq_len=1024)
    run = SimpleNamespace(cfg={}, say=print, world=SimpleNamespace(on_rank_zero=lambda f: f()))

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.json")
        write(path, args.source, args.rows, args.layout)
        before, _ = resident_mib()
        clock = [time.process_time()]
        dataset = jsonl_dataset(tokenizer, data_files=str(path), packed=args.packed)
        clock.append(time.process_time())
        check_rows(run, "dataset", dataset, tokenizer)
        clock.append(time.process_time())
        rows = getattr(dataset, "ds", dataset)
        for index in random.Random(0).choices(range(args.rows), k=1000):
            rows[index]
        clock.append(time.process_time())
        now, peak = resident_mib()
        assert all(row_texts(path, [(args.rows - 1, int(rows.places()[0][1][-1]))]))
        clock.append(time.process_time())
        read, check, sample, last = (end - start for start, end in itertools.pairwise(clock))
        print(
            f"{path.stat().st_size / 2**20:.0f} MiB of file: {now - before:.0f} MiB held, "
            f"{peak - before:.0f} MiB at the peak. CPU time: {read:.1f} s to read, {check:.1f} s "
            f"to check, {sample:.2f} ms a sample, {last:.1f} s to find the last row's text."
        )


if __name__ == "__main__":
    main()
