"""What a step leaves behind."""

from dataclasses import dataclass, field

from torchtune_gradnorm.records.incident import Incident


@dataclass(frozen=True, kw_only=True)
class StepResult:
    """The same on every rank.

    Attributes:
        step: Its number, from 1. Skipped steps count.
        metrics: The global values, under the names of docs/keys.md.
        norm: The gradient's norm before clipping, if it was measured.
        samples: The size of the global batch, on the steps that measure the noise scale.
        skipped: Whether the weights were left as they were.
        should_log: Whether the metrics are due for the logger and the records.
        incident: What a guard found.
    """

    step: int
    metrics: dict[str, float] = field(default_factory=dict)
    norm: float | None = None
    samples: float | None = None
    skipped: bool = False
    should_log: bool = False
    incident: Incident | None = None
