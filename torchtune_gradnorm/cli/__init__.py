"""The `gradnorm` command. Each subcommand imports what it needs, as `tune` loads this file too."""

import argparse
import dataclasses
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from torchtune_gradnorm.errors import GradnormError
from torchtune_gradnorm.records.incident import printable

_RUN_HELP = "a run's output_dir, or one of its record files"


def main(argv: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if argv is None else argv)
    # Versions of argparse differ in which `--` they drop, and a command must stay as typed.
    is_attach = words[:1] == ["attach"] and words[1:2] not in (["-h"], ["--help"])
    arguments = _parser().parse_args(words[:1] if is_attach else words)
    arguments.words = words[1:]
    try:
        lines, status = arguments.run(arguments)
    except (GradnormError, OSError) as error:
        line = f"error: {printable(str(error))}"
        if arguments.command == "report":
            sys.exit(line)
        print(line, file=sys.stderr)
        sys.exit(2)
    try:
        print("".join(f"{printable(line)}\n" for line in lines), end="", flush=True)
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    if status:
        sys.exit(status)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gradnorm")
    commands = parser.add_subparsers(dest="command", required=True)
    report = commands.add_parser(
        "report",
        help="say what a run's gradients did, and draw it",
        description="Print the verdict and the findings, and write a page beside the first run.",
    )
    report.add_argument(
        "runs",
        metavar="OUTPUT_DIR",
        nargs="+",
        type=Path,
        help=f"{_RUN_HELP}; several are compared",
    )
    report.set_defaults(run=_report)
    check = commands.add_parser(
        "check",
        help="say whether a run is healthy",
        description="Exit 0 if the run is healthy, 1 if it is not, and 2 if it cannot be read.",
    )
    check.add_argument("folder", metavar="OUTPUT_DIR", type=Path, help=_RUN_HELP)
    check.add_argument("--json", action="store_true", help="print one JSON object")
    check.set_defaults(run=_check)
    samples = commands.add_parser(
        "samples",
        help="list the dataset's most suspect rows",
        description="Rank the rows by their loss, against the rows trained on at about that time.",
    )
    samples.add_argument("folder", metavar="OUTPUT_DIR", type=Path, help=_RUN_HELP)
    samples.add_argument("--top", metavar="N", default="10", help="how many to list (10)")
    samples.add_argument("--json", action="store_true", help="print one JSON list")
    samples.set_defaults(run=_samples)
    attach = commands.add_parser(
        "attach",
        usage="gradnorm attach [KEY=VALUE ...] -- COMMAND ...",
        help="run a command, and monitor each Hugging Face Trainer in it",
        description="Run COMMAND, and attach to every Hugging Face Trainer that it or its ranks "
        "train with. Each KEY is one of the monitor's, such as log_layer_norms.",
    )
    attach.set_defaults(run=_attach)
    return parser


def _report(arguments: argparse.Namespace) -> tuple[list[str], int]:
    from torchtune_gradnorm.report import write_report

    return write_report([path.expanduser() for path in arguments.runs]), 0


def _check(arguments: argparse.Namespace) -> tuple[list[str], int]:
    from torchtune_gradnorm.analysis.findings import findings
    from torchtune_gradnorm.analysis.verdict import verdict_on
    from torchtune_gradnorm.records.history import History

    run = History.load(arguments.folder.expanduser())
    verdict, found = verdict_on(run), findings(run)
    if arguments.json:
        why = dataclasses.asdict(verdict)
        whole = {"verdict": why.pop("name"), "state": run.state, **why, "steps_done": run.last_step}
        whole |= {
            "planned_steps": run.settings.get("planned_steps"),
            "findings": [f._asdict() for f in found],
        }
        lines = [json.dumps(whole)]
    else:
        lines = [f"{run.name}: {run.summary}", f"Verdict: {verdict.describe()}"]
        lines += [f"  {f.topic}: {f.claim} {f.evidence}".rstrip() for f in found if f.alarming]
    return lines, int(verdict.name != "healthy")


def _samples(arguments: argparse.Namespace) -> tuple[list[str], int]:
    from torchtune_gradnorm.parsing import whole_number
    from torchtune_gradnorm.report.samples import sample_lines

    top = whole_number("--top", arguments.top)
    return sample_lines(arguments.folder.expanduser(), top, as_json=arguments.json), 0


def _attach(arguments: argparse.Namespace) -> tuple[list[str], int]:
    from torchtune_gradnorm.cli.attach import run_attached

    return [], run_attached(arguments.words)
