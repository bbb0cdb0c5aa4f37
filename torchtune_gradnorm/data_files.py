"""The rows of a JSON Lines file or a JSON array, read in pieces. It needs no torch."""

import contextlib
import io
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from torchtune_gradnorm.errors import SettingError

MAX_ROW_LENGTH = 8_000_000  # Characters. That is about two million tokens.
MAX_DEPTH = 100  # Conversations with tool schemas reach about 15.

_CHUNK = 1 << 20
_BLANK = " \t\n\r\f\v\xa0\ufeff\0\x1a"  # With the marks that joining or padding files leaves.
_TOO_LONG = f"has a row of more than {MAX_ROW_LENGTH:,} characters: split it or remove it"
_TOO_DEEP = f"is nested more than {MAX_DEPTH} deep: flatten it or remove it"
_NOT_UTF8 = "is not UTF-8: save the file as UTF-8"


class UnreadableRow(SettingError):
    """Text that is not a row of JSON, as opposed to a row whose fields are wrong."""


class Repeated:
    """Stands for the value of a key that one object gives twice, with different values."""


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if value is not None and fields.setdefault(name := key.strip().lower(), value) != value:
            fields[name] = Repeated()
    return fields


# Numbers keep their spelling: an answer of 1.50 is not "1.5". NaN is how pandas writes a gap.
_DECODER = json.JSONDecoder(
    object_pairs_hook=_object, parse_int=str, parse_float=str, parse_constant=lambda _: None
)


def read_rows(path: Path) -> Iterator[tuple[int, Any]]:
    """Each row's first line, from 1, and its value.

    Keys are in lower case, numbers are text, and a key whose value is null is left out.
    """
    with _open(path) as cursor:
        for line, _, value in cursor.rows():
            yield line, value


def row_texts(path: Path, places: Sequence[tuple[int, int]]) -> list[str | None]:
    """The raw text of some rows, or None for each that the file does not have, in one pass.

    Args:
        path: The file.
        places: For each row its position among the file's rows, from 0, and its first line.
    """
    found: dict[tuple[int, int], str] = {}
    crowded: set[tuple[int, int]] = set()
    with contextlib.suppress(OSError, UnreadableRow), _open(path) as cursor:
        is_array = cursor.peek() == "["
        for position, line in sorted(set(places), key=lambda place: place[1]):
            if text := cursor.only_row_on(line, is_array):
                found[position, line] = text
            elif is_array:
                crowded.add((position, line))
    if crowded:  # Where rows share a line, only counting them tells which is meant.
        with contextlib.suppress(OSError, UnreadableRow), _open(path) as cursor:
            for position, (line, text, _) in zip(
                range(max(crowded)[0] + 1), cursor.rows(), strict=False
            ):
                if (position, line) in crowded:
                    found[position, line] = text
    return [found.get((position, line)) for position, line in places]


@contextlib.contextmanager
def _open(path: Path) -> Iterator["_Cursor"]:
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.peek(4)[:4])
        # A wrong byte is carried along, so that the refusal can name its line.
        yield _Cursor(path, io.TextIOWrapper(file, encoding, errors="surrogateescape"))


class _Cursor:
    """A place in a text file, of which it holds little more than one row."""

    def __init__(self, path: Path, stream: TextIO) -> None:
        self._path, self._stream = path, stream
        self._text, self._at, self._line = "", 0, 1

    def rows(self) -> Iterator[tuple[int, str, Any]]:
        """Each row's first line, its text and its value."""
        return self._elements() if self.peek() == "[" else self._lines()

    def peek(self) -> str:
        """Move to the next character that is not blank, and give it. It is empty at the end."""
        while self._at < len(self._text) or self._read_more():
            if (character := self._text[self._at]) not in _BLANK and not character.isspace():
                return character
            self._at += 1
            self._line += character == "\n"
        return ""

    def only_row_on(self, line: int, is_array: bool) -> str | None:
        """The row that starts on `line`, if no other does. Nothing before that line is parsed."""
        self._skip_to(line)
        if self.peek() != "{" or self._line != line:
            return None
        try:
            if not is_array:
                return self._rest_of_line().strip()
            text = self._value()[0]
            if "\n" in text or self._rest_of_line()[len(text) :].strip() in ("", ",", "]"):
                return text
        except UnreadableRow:
            pass
        return None

    def _lines(self) -> Iterator[tuple[int, str, Any]]:
        while self.peek():
            whole = self._rest_of_line()
            text = whole.rstrip().rstrip(_BLANK)
            self._refuse_wrong_bytes(text)
            try:
                value = _DECODER.decode(text)
            except json.JSONDecodeError as error:
                fix = f"is not JSON ({error.msg}): put one whole object on each line"
                raise self._fault(fix) from None
            except RecursionError:
                raise self._fault(_TOO_DEEP) from None
            self._refuse_deep(text, value)
            yield self._line, text, value
            self._at += len(whole)

    def _elements(self) -> Iterator[tuple[int, str, Any]]:
        self._at += 1
        while self.peek() not in ("]", ""):
            text, value = self._value()
            self._refuse_wrong_bytes(text)
            self._refuse_deep(text, value)
            yield self._line, text, value
            self._at += len(text)
            self._line += text.count("\n")
            if (following := self.peek()) not in (",", "]", ""):
                raise self._fault("is not JSON: put a comma between the rows of an array")
            self._at += following == ","
        if not self.peek():
            raise self._fault("ends inside the array: the file is cut short, so save it again")
        self._at += 1
        if self.peek():
            raise self._fault("goes on after the array: keep one array, or one object a line")

    def _value(self) -> tuple[str, Any]:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except RecursionError:
                raise self._fault(_TOO_DEEP) from None
            except json.JSONDecodeError as error:
                # The longest token that is an error when cut short is a pair of \u escapes.
                is_cut = len(self._text) - error.pos < 12 or error.msg.startswith("Unterminated")
                lines_down = self._text.count("\n", self._at, error.pos)
                if is_cut and len(self._text) - self._at > MAX_ROW_LENGTH:
                    raise self._fault(_TOO_LONG) from None
                if not (is_cut and self._read_more()):
                    fix = f"is not JSON ({error.msg}): correct that row of the array"
                    raise self._fault(fix, lines_down) from None
            else:
                if end - self._at > MAX_ROW_LENGTH:
                    raise self._fault(_TOO_LONG)
                return self._text[self._at : end], value

    def _rest_of_line(self) -> str:
        while (end := self._text.find("\n", self._at)) < 0:
            if len(self._text) - self._at > MAX_ROW_LENGTH or not self._read_more():
                end = len(self._text)
                break
        if end - self._at > MAX_ROW_LENGTH:
            raise self._fault(_TOO_LONG)
        return self._text[self._at : end]

    def _skip_to(self, line: int) -> None:
        while self._line + (ends := self._text.count("\n", self._at)) < line:
            self._line, self._at = self._line + ends, len(self._text)
            if not self._read_more():
                return
        while self._line < line:
            self._line, self._at = self._line + 1, self._text.index("\n", self._at) + 1

    def _read_more(self) -> bool:
        try:
            more = self._stream.read(_CHUNK)
        except UnicodeDecodeError:  # Only UTF-16 and UTF-32 raise it.
            raise self._fault("or a later one, is damaged: save the file as UTF-8") from None
        self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _refuse_wrong_bytes(self, text: str) -> None:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise self._fault(_NOT_UTF8, text.count("\n", 0, error.start)) from None

    def _refuse_deep(self, text: str, value: Any) -> None:
        if text.count("[") + text.count("{") <= MAX_DEPTH:
            return
        level = [value]
        for _ in range(MAX_DEPTH):
            level = [
                child
                for parent in level
                for child in (parent.values() if isinstance(parent, dict) else parent)
                if isinstance(child, dict | list)
            ]
        if level:
            raise self._fault(_TOO_DEEP)

    def _fault(self, fix: str, lines_down: int = 0) -> UnreadableRow:
        return UnreadableRow(f"{self._path}, line {self._line + lines_down}, {fix}.")
