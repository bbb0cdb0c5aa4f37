"""The verdict on a stored run."""

import dataclasses

from torchtune_gradnorm.analysis import updates
from torchtune_gradnorm.analysis.judge import Judge
from torchtune_gradnorm.records.history import History
from torchtune_gradnorm.records.verdict import Verdict


def verdict_on(run: History) -> Verdict:
    """The live run's, which saw every step. A run that ended on an error has `failed`."""
    verdict = run.verdict or _from_metrics(run)
    was_stopped_for_it = (
        run.settings.get("on_divergence") in ("stop", "rollback") and verdict.name == "diverged"
    )
    if run.state != "failed" or was_stopped_for_it:
        return verdict
    if not verdict.is_trouble:
        return Verdict(name="failed", step=run.last_step or None, cause=run.end_reason)
    ending = f"The run ended on an error: {run.end_reason}"
    if not verdict.cause:
        return dataclasses.replace(verdict, name="failed", cause=ending)
    return dataclasses.replace(verdict, name="failed", evidence=f"{verdict.evidence} {ending}")


def _from_metrics(run: History) -> Verdict:
    """For records of version 0.1.0, which hold no verdict."""
    judge = Judge("optimizer.lr" if "recipe" in run.settings else "lr")
    unexplained = {incident.step for incident in run.incidents if not incident.culprit}
    for row in run.rows():
        step = int(row["step"])
        if updates.is_sampled(step) or judge.has_jumped(row.get("loss"), row.get("grad_norm")):
            judge.updates.add(step, updates.summary(row, lr=None))
        judge.add_step(step, row, row.get("grad_norm"), has_incident=step in unexplained)
        for key in row.keys() & {"val_loss", "eval_loss"}:
            judge.add_validation_loss(step, row[key])
    return judge.verdict()
