"""A step that went wrong, and its wording for the log and the report."""

from dataclasses import dataclass, field
from typing import Any

from torchtune_gradnorm.records.origin import describe_origin

_MOST_SAMPLES = 8
_ACTIONS = {
    "warn": "The step was applied",
    "clip": "It was clipped to the baseline",
    "skip": "The step was skipped",
    "raise": "The run was stopped",
}


@dataclass(frozen=True, kw_only=True)
class Incident:
    """The fields are those of the stored record: see docs/records.md."""

    step: int
    kind: str
    action: str
    norm: float | None
    baseline: float | None
    parameters: dict[str, float | None]
    samples: list[list[list[int]]] = field(default_factory=list)
    replay: str | None = None
    culprit: dict[str, Any] | None = None
    origin: dict[str, Any] | None = None
    detail: str | None = None

    def describe(self) -> str:
        """One line, safe to print in a terminal."""
        if self.detail:
            return printable(f"Step {self.step}: {self.detail}.")
        sentences = [f"Step {self.step}: {self._what()}", _ACTIONS.get(self.action, self.action)]
        sentences += filter(
            None, [self._where(), describe_origin(self.origin), self._which_sample()]
        )
        return printable(". ".join(sentences) + ".")

    def _what(self) -> str:
        if self.kind == "spike" and self.norm and self.baseline:
            return (
                f"gradient norm {self.norm:.3g} is {self.norm / self.baseline:.1f} times "
                f"its baseline of {self.baseline:.3g}"
            )
        if self.kind == "loss":
            return "the loss is not finite"
        if self.norm is None:
            return "the gradient is not finite"
        return f"gradient norm {self.norm:.3g} is too large to square in float32"

    def _where(self) -> str | None:
        names = [
            name if share is None else f"{name} ({share:.0%})"
            for name, share in list(self.parameters.items())[:3]
        ]
        lead = "Nearest the output in" if self.norm is None else "Mostly in"
        return f"{lead} {', '.join(names)}" if names else None

    def _which_sample(self) -> str | None:
        if self.culprit:
            pack = f" (in pack {self.culprit['pack']})" if "pack" in self.culprit else ""
            text = f': "{self.culprit["text"]}"' if "text" in self.culprit else ""
            return f"Sample {self.culprit['index']}{pack} is at fault{text}"
        if self.replay == "no_culprit":
            return "Replayed, no single sample accounts for it"
        if self.replay == "unstable":
            return "No sample is blamed, as the whole run is in trouble"
        if self.replay == "over_budget":
            return "Not replayed, because the run's replays are used up for now"
        indices = [index for rank in self.samples for batch in rank for index in batch]
        more = f" and {len(indices) - _MOST_SAMPLES} more" if indices[_MOST_SAMPLES:] else ""
        listed = ", ".join(map(str, indices[:_MOST_SAMPLES]))
        return f"Its samples were {listed}{more}" if indices else None


def printable(text: str) -> str:
    """`text` with line ends, terminal escapes and other control characters spelled out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
