"""A torchtune dataset for JSON files of prompts and answers, or of conversations."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torchtune_gradnorm.datasets.conversations import Conversations, FileConversations
from torchtune_gradnorm.datasets.packing import LazyPackedDataset
from torchtune_gradnorm.datasets.turns import RowFormat
from torchtune_gradnorm.parsing import refusal

Turns = Sequence[tuple[str, str]]  # Each a role and its text.


def jsonl_dataset(
    tokenizer: Any,
    *,
    data_files: str | Sequence[str],
    column_map: Mapping[str, str] | None = None,
    ignore_fields: str | Sequence[str] = (),
    packed: bool = False,
) -> Any:
    """Rows with a conversation, or with a prompt and an answer under usual names.

    Args:
        tokenizer: The model's.
        data_files: JSON Lines files or JSON arrays.
        column_map: Other names: `{"input": NAME, "output": NAME}`, or `{"messages": NAME}`.
        ignore_fields: Fields of a row or a turn to pass over, which would be read or refused.
        packed: Whether to join rows into sequences of the tokenizer's `max_seq_len`.

    Raises:
        SettingError: With the file and line of the first row that cannot be trained on as meant.
    """
    _refuse_unpackable(tokenizer, packed)
    paths = [Path(file).expanduser() for file in _listed(data_files)]
    row_format = RowFormat(column_map or {}, _listed(ignore_fields or ()))
    return _packed_if(packed, FileConversations(paths, row_format, tokenizer), tokenizer)


def conversation_dataset(conversations: Iterable[Turns], tokenizer: Any, packed: bool) -> Any:
    """Conversations that are at hand. The assistant's turns are trained on."""
    _refuse_unpackable(tokenizer, packed)
    rows = ([(role, text, role == "assistant") for role, text in turns] for turns in conversations)
    return _packed_if(packed, Conversations(rows, tokenizer), tokenizer)


def _listed(names: str | Sequence[str]) -> Sequence[str]:
    return [names] if isinstance(names, str | Path) else names


def _refuse_unpackable(tokenizer: Any, packed: bool) -> None:
    if packed and not tokenizer.max_seq_len:
        raise refusal("dataset.packed", True, "it needs a tokenizer.max_seq_len.")


def _packed_if(packed: bool, rows: Conversations, tokenizer: Any) -> Any:
    if not packed:
        return rows
    return LazyPackedDataset(rows, max_seq_len=tokenizer.max_seq_len, padding_idx=tokenizer.pad_id)
