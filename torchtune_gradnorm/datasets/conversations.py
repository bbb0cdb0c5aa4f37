"""Conversations as a torchtune dataset."""

from array import array
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torchtune.data import Message
from torchtune.datasets._sft import SFTTransform

from torchtune_gradnorm.data_files import UnreadableRow, read_rows
from torchtune_gradnorm.datasets.other_formats import advice_for
from torchtune_gradnorm.datasets.storage import CompressedRows
from torchtune_gradnorm.datasets.turns import RowFormat, Turn
from torchtune_gradnorm.errors import SettingError


class Conversations:
    """Tokenized when they are asked for."""

    def __init__(self, conversations: Iterable[list[Turn]], tokenizer: Any) -> None:
        self._tokenize = SFTTransform(model_transform=tokenizer)
        self._rows = CompressedRows()
        for turns in conversations:
            self._rows.append(turns)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self._tokenize({"messages": self.messages(index)})

    def messages(self, index: int) -> list[Message]:
        return _messages(self._rows[index])

    def content_digest(self) -> int:
        """Of every row's text and mask, so that a resume notices any edit."""
        return self._rows.checksum

    def rows_without_answer(self) -> np.ndarray:
        """Those in which no turn is trained on, or one that is has no text."""
        return np.asarray(self._rows.without_answer)

    def most_tokens(self) -> np.ndarray:
        """For each row a bound on its length, found without tokenizing it.

        A token stands for at least one byte of text, and the markup of two turns is no longer
        than the shortest conversation.
        """
        shortest = _messages([("user", "a", False), ("assistant", "a", True)])
        markup = len(self._tokenize({"messages": shortest})["tokens"])
        bounds = np.array(self._rows.turn_counts, dtype=np.uint32)
        bounds += 1  # In place, because a copy can be a tenth of a file of short rows.
        bounds //= 2
        bounds *= markup
        bounds += np.asarray(self._rows.text_bytes)
        return bounds


class FileConversations(Conversations):
    """The rows of `paths`, all read and checked at once."""

    def __init__(self, paths: Sequence[Path], row_format: RowFormat, tokenizer: Any) -> None:
        super().__init__((), tokenizer)
        self._places = [(str(path.absolute()), self._read(path, row_format)) for path in paths]

    def places(self) -> list[tuple[str, np.ndarray]]:
        """Each file's absolute path, and the line on which each of its rows starts, from 1."""
        return self._places

    def _read(self, path: Path, row_format: RowFormat) -> np.ndarray:
        lines = array("i")
        try:
            for line, row in read_rows(path):
                try:
                    self._rows.append(row_format.turns(row))
                except ValueError as error:
                    kind = SettingError if isinstance(row, dict) else UnreadableRow
                    shares_line = lines and lines[-1] == line
                    row_number = f", row {len(lines)} (counted from 0)" if shares_line else ""
                    raise kind(f"{path}, line {line}{row_number}: {error}") from None
                lines.append(line)
        except UnreadableRow as error:
            raise SettingError((not lines and advice_for(path)) or str(error)) from None
        if not lines:
            raise SettingError(f"{path} has no rows: fill it, or correct dataset.data_files.")
        return np.asarray(lines)


def _messages(turns: list[Turn]) -> list[Message]:
    return [Message(role, text, masked=not trained) for role, text, trained in turns]
