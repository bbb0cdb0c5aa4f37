"""At start-up: rows that would stop the run, and rows that teach less than they seem to."""

import enum
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torchtune.data import CROSS_ENTROPY_IGNORE_IDX
from torchtune.datasets import (
    ConcatDataset,
    PackedDataset,
    PreferenceDataset,
    SFTDataset,
    TextCompletionDataset,
)

from torchtune_gradnorm.errors import SettingError, one_line
from torchtune_gradnorm.training.randomness import draws_random_numbers
from torchtune_gradnorm.training.run import Run

SECONDS = 5.0  # Of tokenizing, for each dataset. After that the counts are estimates.
_ROWS_NAMED = 10
_SHORTEST_STOCK_CONTEXT = 4096


class _Finding(enum.Enum):
    LOST = "no targets, because tokenizer.max_seq_len={} cuts off the whole answer"
    CUT = "the end cut off by tokenizer.max_seq_len={}"
    NO_TARGETS = "no targets"
    EMPTY = "an empty answer, which teaches the model to say nothing"


def check_rows(run: Run, key: str, dataset: Any, tokenizer: Any) -> None:
    """Say how many rows have no targets or are cut, and which. Call it on all ranks.

    A dataset class of the user's own is not read: that may be slow, or change its state.
    """
    if not hasattr(dataset, "__len__"):
        raise SettingError(
            f"{key} is a stream, with no length or row numbers to plan and resume by: "
            "give a dataset with __len__ and __getitem__."
        )
    is_list = isinstance(dataset, ConcatDataset)
    parts = {}
    for number, part in enumerate(dataset._datasets if is_list else [dataset]):
        rows = part.ds if isinstance(part, PackedDataset) else part
        if _is_ours(rows) or isinstance(
            rows, SFTDataset | TextCompletionDataset | PreferenceDataset
        ):
            parts[f"{key}[{number}]" if is_list else key] = rows

    def check() -> None:
        with draws_random_numbers():  # Or rank zero's generators would run ahead of the others'.
            for name, rows in parts.items():
                checks = _RowChecks(name, rows, tokenizer)
                checks.refuse_longer_than_model(run)
                for line in checks.findings():
                    run.say(line)

    run.world.on_rank_zero(check)


def _is_ours(rows: Any) -> bool:
    return hasattr(rows, "most_tokens")


class _RowChecks:
    def __init__(self, key: str, rows: Any, tokenizer: Any) -> None:
        self._key, self._rows, self._tokenizer = key, rows, tokenizer
        self._limit: int | None = getattr(tokenizer, "max_seq_len", None)
        self._most_tokens = rows.most_tokens() if _is_ours(rows) else None

    def refuse_longer_than_model(self, run: Run) -> None:
        """The model would raise an error when such a row's step comes."""
        if self._most_tokens is None:
            return
        longest = min(self._most_tokens.max(initial=0), self._limit or np.inf)
        context = _context_length(run, longest)
        if not context or longest <= context:
            return
        long = np.flatnonzero(self._most_tokens > context)
        for index in _for_a_while(long[np.argsort(self._most_tokens[long])[::-1]]):
            if self._measure(index, context + 1)[0] > context:
                raise SettingError(
                    f"{self._key}: {self._name([index])} has more tokens than the model's "
                    f"{context} positions: set tokenizer.max_seq_len={context} or less."
                )

    def findings(self) -> Iterator[str]:
        if self._most_tokens is None:
            doubtful = np.arange(len(self._rows))
        else:
            may_be_cut = np.flatnonzero(self._most_tokens > (self._limit or np.inf))
            doubtful = np.union1d(may_be_cut, self._rows.rows_without_answer())
        found, looked_at = defaultdict(list), 0
        # Shuffled, so that the rows that there is time for stand for the rest.
        for index in _for_a_while(np.random.default_rng(0).permutation(doubtful)):
            looked_at += 1
            found[self._finding(index)].append(index)
        for finding in filter(found.__contains__, _Finding):
            indices = sorted(found[finding])
            count = round(len(indices) * len(doubtful) / looked_at)
            about = "" if looked_at == len(doubtful) else "about "
            yield (
                f"{self._key}: {about}{count:,} of {len(self._rows):,} rows "
                f"{'has' if count == 1 else 'have'} {finding.value.format(self._limit)}: "
                f"{'such as ' * (bool(about) or count > _ROWS_NAMED)}"
                f"{self._name(indices[:_ROWS_NAMED])}."
            )

    def _finding(self, index: int) -> _Finding | None:
        limit = self._limit
        length, has_targets = self._measure(index, limit)
        # torchtune cuts plain text one token short of the limit.
        if limit and length >= limit - 1 and self._measure(index, limit + 2)[0] > length:
            return _Finding.CUT if has_targets else _Finding.LOST
        if not has_targets:
            return _Finding.NO_TARGETS
        answers = [m for m in self._messages(index) if m.role == "assistant" and not m.masked]
        return None if all(m.text_content.strip() for m in answers) else _Finding.EMPTY

    def _measure(self, index: int, limit: int | None) -> tuple[int, bool]:
        """A row's length under `limit`, and if it has targets. A pair's worse side counts."""
        try:
            if limit != self._limit:
                self._tokenizer.max_seq_len = limit
            sample = self._rows[index]
        except Exception as error:
            raise SettingError(
                f"{self._key}: {self._name([index])} cannot be read ({type(error).__name__}: "
                f"{one_line(error)}): check the column names, and for empty or numeric cells."
            ) from error
        finally:
            if limit != self._limit:
                self._tokenizer.max_seq_len = self._limit
        sides = [np.asarray(sample[key]) for key in sample if key.endswith("labels")]
        has_targets = all((labels[1:] != CROSS_ENTROPY_IGNORE_IDX).any() for labels in sides)
        return max(map(len, sides), default=0), has_targets

    def _messages(self, index: int) -> Sequence[Any]:
        if _is_ours(self._rows):
            return self._rows.messages(index)
        if type(self._rows) is SFTDataset and (transform := self._rows._message_transform):
            return transform(self._rows._data[index]).get("messages", ())
        return ()

    def _name(self, indices: Sequence[int]) -> str:
        """Rows by file and line where those are known."""
        if not hasattr(self._rows, "places"):
            return f"{_listed('row', indices)} (counted from 0)"
        named, start = [], 0
        for path, lines in self._rows.places():
            own = [index - start for index in indices if 0 <= index - start < len(lines)]
            if own and len(lines) > 1 and lines[0] == lines[-1]:  # An array on one line.
                named.append(f"{path}, {_listed('row', own)} (counted from 0)")
            elif own:
                named.append(f"{path}, {_listed('line', lines[own].tolist())}")
            start += len(lines)
        return "; ".join(named)


def _listed(noun: str, numbers: Sequence[int]) -> str:
    return f"{noun}{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"


def _for_a_while(indices: np.ndarray) -> Iterator[int]:
    deadline = time.monotonic() + SECONDS
    for index in indices:
        yield int(index)
        if time.monotonic() > deadline:
            return


def _context_length(run: Run, longest_row: float) -> int | None:
    """The model's, if it can be known before the model is loaded and might matter."""
    section = run.cfg.get("model") or {}
    if not str(section.get("_component_")).startswith("torchtune."):
        return None
    if "max_seq_len" in section or longest_row <= _SHORTEST_STOCK_CONTEXT:
        return section.get("max_seq_len")
    with torch.device("meta"):
        return getattr(run.build("model"), "max_seq_len", None)
