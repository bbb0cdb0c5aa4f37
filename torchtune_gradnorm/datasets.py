"""A torchtune dataset for a JSON Lines file of prompts and answers, or of conversations."""

import functools
import json
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torchtune.data import Message, validate_messages
from torchtune.datasets import PackedDataset
from torchtune.datasets._sft import SFTTransform

from torchtune_gradnorm.errors import SettingError
from torchtune_gradnorm.parsing import refusal

Turns = Sequence[tuple[str, str]]  # Each a role and its text.

_PROMPT_KEYS = ("instruction", "question", "prompt", "input")
_ANSWER_KEYS = ("answer", "completion", "response", "output")
_ROLES = ("system", "user", "assistant")


class Conversations:
    """Tokenized when they are asked for. Only the assistant's turns are trained on."""

    def __init__(self, conversations: Sequence[Turns], tokenizer: Any) -> None:
        self._conversations = conversations
        self._tokenize = SFTTransform(model_transform=tokenizer)

    def __len__(self) -> int:
        return len(self._conversations)

    def content_digest(self) -> int:
        """Of every row's text, so that a resume notices any edit."""
        return functools.reduce(
            lambda crc, turns: zlib.crc32(ascii(turns).encode(), crc), self._conversations, 0
        )

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self._tokenize({"messages": _messages(self._conversations[index])})


def conversation_dataset(conversations: Sequence[Turns], tokenizer: Any, packed: bool) -> Any:
    dataset = Conversations(conversations, tokenizer)
    if not packed:
        return dataset
    if not tokenizer.max_seq_len:
        raise refusal("dataset.packed", True, "it needs a tokenizer.max_seq_len.")
    return PackedDataset(dataset, max_seq_len=tokenizer.max_seq_len, padding_idx=tokenizer.pad_id)


def jsonl_dataset(
    tokenizer: Any,
    *,
    data_files: str | Sequence[str],
    column_map: Mapping[str, str] | None = None,
    packed: bool = False,
) -> Any:
    """Each line is an object with `messages`, or with a prompt and an answer under usual names.

    `column_map` gives other names, as in torchtune: `{"input": NAME, "output": NAME}`.
    """
    files = [data_files] if isinstance(data_files, str) else data_files
    conversations = [
        turns for f in files for turns in _read(Path(f).expanduser(), column_map or {})
    ]
    return conversation_dataset(conversations, tokenizer, packed)


def _messages(turns: Turns) -> list[Message]:
    return [Message(role, text, masked=role != "assistant") for role, text in turns]


def _read(path: Path, column_map: Mapping[str, str]) -> Iterator[Turns]:
    content = path.read_bytes()
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise SettingError(f"{path}, line {line}, is not UTF-8: save the file as UTF-8.") from None
    # Not splitlines(), which also breaks at characters that JSON strings may hold.
    for number, line_text in enumerate(
        text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1
    ):
        if not line_text.strip():
            continue
        try:
            # Numbers keep their spelling: an answer of 1.50 is not "1.5".
            turns = _turns(json.loads(line_text, parse_int=str, parse_float=str), column_map)
            validate_messages(_messages(turns))
        except json.JSONDecodeError as error:
            fix = f"is not JSON ({error.msg}): put one whole object on each line"
            raise SettingError(f"{path}, line {number}, {fix}.") from None
        except ValueError as error:
            raise SettingError(f"{path}, line {number}: {error}") from None
        yield turns


def _fields(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError("expected an object in braces; put one whole object on each line.")
    return {key.strip().lower(): field for key, field in value.items() if field is not None}


def _turns(row: Any, column_map: Mapping[str, str]) -> Turns:
    fields = _fields(row)
    turns: list[tuple[str, Any]]
    if "messages" in fields and not column_map:
        messages = fields["messages"] if isinstance(fields["messages"], list) else [None]
        pairs = [(m.get("role"), m.get("content")) for m in map(_fields, messages)]
        turns = [(str(role).strip().lower(), content) for role, content in pairs]
    else:
        prompt = _column(fields, "input", _PROMPT_KEYS, column_map)
        context = None if "input" in column_map else fields.get("context")
        if context and isinstance(context, str) and isinstance(prompt, str):  # Dolly's format.
            prompt = f"{prompt}\n\n{context}"
        turns = [
            ("user", prompt),
            ("assistant", _column(fields, "output", _ANSWER_KEYS, column_map)),
        ]
        if "system" in fields:
            turns.insert(0, ("system", fields["system"]))
    if not all(role in _ROLES and isinstance(content, str) for role, content in turns):
        raise ValueError(f"each message needs text and one of the roles {', '.join(_ROLES)}.")
    return turns


def _column(
    fields: Mapping[str, Any], side: str, usual: Sequence[str], column_map: Mapping[str, str]
) -> Any:
    names = [column_map[side].strip().lower()] if side in column_map else usual
    found = [name for name in names if name in fields]
    if found == ["instruction", "input"]:  # Alpaca's format.
        return f"{fields['instruction']}\n\n{fields['input']}".rstrip()
    if len(found) != 1:
        raise ValueError(
            f"it has values for {list(fields)}, and needs exactly one of {list(names)}; "
            f"fill it in, or name it with dataset.column_map.{side}=KEY."
        )
    return fields[found[0]]
