"""Where in the data a run stands."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass


@dataclass
class Progress:
    """The order of samples follows from the seed and the epoch, so this is the loader's state."""

    epoch: int = 0
    batches_done: int = 0  # Global batches of this epoch.

    def state_dict(self) -> dict[str, int]:
        return asdict(self)

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self.epoch, self.batches_done = state["epoch"], state["batches_done"]
