"""What to tell someone whose file is not JSON: the overrides for torchtune's own builder."""

import contextlib
import csv
import shlex
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from torchtune_gradnorm.datasets.turns import ANSWER_KEYS, PROMPT_KEYS

_BUILDER = "dataset._component_=torchtune.datasets."
_ARCHIVES = (b"\x1f\x8b", b"PK\x03\x04", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh")


def advice_for(path: Path) -> str | None:
    """For a file whose first row cannot be read. None if it seems meant as JSON."""
    if not path.is_file():  # A pipe cannot be read again.
        return None
    with path.open("rb") as file:
        start = file.read(65_536)
    suffix = path.suffix.lower()
    if start.startswith(_ARCHIVES):
        return f"{path} is compressed or a workbook: unpack it, or save it as JSON Lines or CSV."
    if start.startswith(b"PAR1"):
        kind, overrides = "Parquet", _table("parquet", _parquet_columns(path))
    elif start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{"):
        return None
    elif suffix in (".csv", ".tsv"):
        kind, overrides = "CSV", _csv(start.decode("utf-8-sig", "replace").splitlines()[0])
    elif suffix in (".txt", ".text", ".md"):
        kind, overrides = (
            "plain text",
            [f"{_BUILDER}text_completion_dataset", "dataset.source=text"],
        )
    else:
        return None
    return f"{path} is {kind}, not JSON. torchtune reads that, so add: {shlex.join(overrides)}"


def _csv(header: str) -> list[str]:
    delimiter = max(",;\t", key=header.count)
    overrides = _table("csv", next(csv.reader([header], delimiter=delimiter), []))
    overrides.append("dataset.na_filter=False")  # Or pandas takes an answer of "None" for a gap.
    if delimiter != ",":
        overrides.append('dataset.delimiter="\\t"' if delimiter == "\t" else "dataset.delimiter=;")
    return overrides


def _parquet_columns(path: Path) -> list[str]:
    with contextlib.suppress(ValueError, OSError):  # pyarrow comes with torchtune.
        return import_module("pyarrow.parquet").read_schema(path).names
    return []


def _table(source: str, columns: Sequence[str]) -> list[str]:
    def column(*usual: str) -> str | None:
        named = {name.strip().lower(): name for name in columns}
        return next((named[name] for name in usual if name in named), None)

    builder, settings = "instruct_dataset", {}
    prompt, answer = column(*PROMPT_KEYS), column(*ANSWER_KEYS)
    if source == "parquet" and (chat := column("messages", "conversations")):
        builder = "chat_dataset"
        style = "openai" if chat == column("messages") else "sharegpt"
        settings = {"conversation_column": chat, "conversation_style": style}
    elif not answer and (text := column("text")):
        builder, settings = "text_completion_dataset", {"column": text}
    elif {"instruction", "input", "output"} <= set(columns):  # Any other would drop `input`.
        builder, settings = "alpaca_dataset", {"train_on_input": "False"}
    else:
        settings = {"column_map.input": prompt or "COLUMN", "column_map.output": answer or "COLUMN"}
    named = [f"dataset.{key}={value}" for key, value in ({"source": source} | settings).items()]
    return [_BUILDER + builder, *named]
