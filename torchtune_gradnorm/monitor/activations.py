"""The `log_activations` values."""

from torch import nn

from torchtune_gradnorm.monitor.reduce.ranks import Ranks
from torchtune_gradnorm.monitor.schedule import Schedule


class ActivationStats:
    def __init__(self, model: nn.Module, schedule: Schedule, ranks: Ranks) -> None: ...

    def take(self) -> dict[str, float]:
        return {}

    def clear(self) -> None: ...

    def close(self) -> None: ...
