"""Where in the data a run stands."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass
class Progress:
    """The order of samples follows from the seed and the epoch, so this is the loader's state.

    Attributes:
        batches_done: Global batches of this epoch, those that were passed over included.
        passed_over: For each rollback, the first batch to leave out and the one after the last.
            They are counted from the run's start.
        lr_factor: What rollbacks have multiplied the config's learning rate by.
    """

    epoch: int = 0
    batches_done: int = 0
    passed_over: list[list[int]] = field(default_factory=list)
    lr_factor: float = 1.0

    def next_batch(self, start: int, steps_per_epoch: int) -> int:
        """This epoch's first batch from `start` on that is not to be passed over."""
        offset = self.epoch * steps_per_epoch
        for first, end in sorted(self.passed_over):
            if first <= offset + start < end:
                start = end - offset
        return min(start, steps_per_epoch)

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update(asdict(Progress(**state)))
