"""The verdict on a stored run."""

from torchtune_gradnorm.records.history import History
from torchtune_gradnorm.records.verdict import Verdict


def verdict_on(run: History) -> Verdict:
    return run.verdict or Verdict(name="unknown")
