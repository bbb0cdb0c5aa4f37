"""`on_divergence=rollback`: which data to pass over, and when to lower the rate or give up."""

import dataclasses

from torchtune_gradnorm.errors import DivergenceError
from torchtune_gradnorm.records.incident import Incident
from torchtune_gradnorm.records.verdict import Verdict
from torchtune_gradnorm.training.progress import Progress

MOST_TRIES = 3
_BATCHES_BEFORE = 3  # The loss shows the harm only after the step that did it.
_SAME_TROUBLE_WITHIN = 1000  # Batches. Later trouble gets its own three tries.


def plan_rollback(
    verdict: Verdict,
    now: Progress,
    saved: Progress,
    *,
    step: int,
    saved_step: int,
    steps_per_epoch: int,
    lr: float,
) -> tuple[Progress, Incident]:
    """The progress to go on from, and the incident that tells of it.

    Args:
        verdict: Says where the trouble began, and may name a learning rate.
        now: The progress after `step`.
        saved: The progress of the checkpoint, which was saved after `saved_step`.
        lr: The config's learning rate.

    Raises:
        DivergenceError: If this trouble has had its three tries.
    """
    end = now.epoch * steps_per_epoch + now.batches_done
    tries = sum(end - earlier_end < _SAME_TROUBLE_WITHIN for _, earlier_end in now.passed_over)
    if tries >= MOST_TRIES:
        raise DivergenceError(
            f"After {MOST_TRIES} rollbacks the run has again {verdict.describe()}"
        )
    began = verdict.step or step
    first = end - min(step - began + 1 + _BATCHES_BEFORE, step - saved_step)
    detail = (
        f"{verdict.evidence} The run went back to step {saved_step}, and passes over "
        f"{end - first} batches"
    )

    factor = now.lr_factor
    if tries:
        named = verdict.fix and verdict.fix.partition("optimizer.lr=")[2]
        factor = float(named) / lr if named else factor / 2
        detail += f", with the learning rate lowered to {lr * factor:.3g}"
    progress = dataclasses.replace(
        saved, passed_over=[*now.passed_over, [first, end]], lr_factor=factor
    )
    incident = Incident(
        step=began,
        kind="rollback",
        action="rollback",
        norm=None,
        baseline=None,
        parameters={},
        detail=detail,
    )
    return progress, incident
