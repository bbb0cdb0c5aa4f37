"""The `gradnorm` command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from torchtune_gradnorm.errors import GradnormError
from torchtune_gradnorm.records.incident import printable
from torchtune_gradnorm.report import write_report


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="gradnorm")
    commands = parser.add_subparsers(dest="command", required=True)
    report = commands.add_parser(
        "report",
        help="say what a run's gradients did, and draw it",
        description="Print the findings, and write report.html into the first folder.",
    )
    report.add_argument(
        "runs",
        metavar="OUTPUT_DIR",
        nargs="+",
        type=Path,
        help="a run's output_dir, or one of its record files; several are overlaid",
    )
    try:
        lines = write_report([path.expanduser() for path in parser.parse_args(argv).runs])
    except (GradnormError, OSError) as error:
        sys.exit(f"error: {printable(str(error))}")
    print("\n".join(map(printable, lines)))
