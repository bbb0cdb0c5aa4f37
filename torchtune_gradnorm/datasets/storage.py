"""Conversations in memory, in less room than their file takes."""

import bisect
import marshal
import zlib
from array import array

from torchtune_gradnorm.datasets.turns import Turn

_BLOCK_BYTES = 16_384  # Larger blocks compress little better, and each read unpacks a whole one.
_MOST_TURNS = 2**16 - 1


class CompressedRows:
    """A list to append to. It is a copy, so an edit to the file cannot reach a run in progress.

    Attributes:
        text_bytes: For each row, the size of its text in UTF-8.
        turn_counts: For each row, how many turns it has, up to 65,535.
        without_answer: The rows in which no turn is trained on, or one that is has no text.
        checksum: Of all rows.
    """

    def __init__(self) -> None:
        self.text_bytes, self.turn_counts, self.without_answer = array("I"), array("H"), array("I")
        self.checksum = 0
        self._blocks: list[bytes] = []
        self._block_starts = array("I", [0])
        self._open_block: list[list[Turn]] = []
        self._open_bytes = 0

    def append(self, turns: list[Turn]) -> None:
        answers = [text for _, text, trained in turns if trained]
        if not answers or not all(map(str.strip, answers)):
            self.without_answer.append(len(self))
        size = sum([len(text.encode()) for _, text, _ in turns])
        self.text_bytes.append(size)
        self.turn_counts.append(min(len(turns), _MOST_TURNS))
        # Checkpoints store this, so a turn with the usual mask must keep counting as a pair.
        counted = [turn[:2] if turn[2] == (turn[0] == "assistant") else turn for turn in turns]
        self.checksum = zlib.crc32(ascii(counted).encode(), self.checksum)

        self._open_block.append(turns)
        self._open_bytes += size + 16 * len(turns)
        if self._open_bytes >= _BLOCK_BYTES:
            self._blocks.append(zlib.compress(marshal.dumps(self._open_block), 1))
            self._block_starts.append(len(self))
            self._open_block, self._open_bytes = [], 0

    def __len__(self) -> int:
        return len(self.text_bytes)

    def __getitem__(self, index: int) -> list[Turn]:
        index = range(len(self))[index]
        number = bisect.bisect_right(self._block_starts, index) - 1
        is_open = number == len(self._blocks)
        block = (
            self._open_block if is_open else marshal.loads(zlib.decompress(self._blocks[number]))
        )
        return block[index - self._block_starts[number]]
