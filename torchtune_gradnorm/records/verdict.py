"""The answer to "is this run healthy, and if not, why?", as it is stored and printed."""

from dataclasses import dataclass

from torchtune_gradnorm.records.incident import printable


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """docs/health.md gives the rules.

    Attributes:
        name: `healthy`, `unstable`, `diverged`, `stalled`, `failed` or `unknown`.
        step: Where the trouble began.
        evidence: What was seen, in one or two sentences.
        cause: The likely cause as a sentence, or None if the records do not show one.
        fix: The override to try, such as `optimizer.lr=0.003`.
    """

    name: str
    step: int | None = None
    evidence: str = ""
    cause: str | None = None
    fix: str | None = None

    @property
    def is_trouble(self) -> bool:
        return self.name not in ("healthy", "unknown")

    def describe(self) -> str:
        """One line, safe to print in a terminal."""
        since = "" if self.step is None else f", from step {self.step:,}"
        cause = self.cause or ("The cause is unknown." if self.is_trouble else None)
        parts = [f"{self.name}{since}.", self.evidence, cause, self.fix and f"Try {self.fix}."]
        return printable(" ".join(filter(None, parts)))
