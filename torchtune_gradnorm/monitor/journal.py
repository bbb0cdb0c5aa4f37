"""Where a run's results go: the console and the records."""

import contextlib
import dataclasses
import logging
import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torchtune_gradnorm.analysis.samples import Ranking
from torchtune_gradnorm.errors import GradnormError, Interrupted, RecordsError, one_line
from torchtune_gradnorm.monitor.reduce.ranks import Ranks
from torchtune_gradnorm.monitor.result import StepResult
from torchtune_gradnorm.records.samples import SampleStore
from torchtune_gradnorm.records.verdict import Verdict
from torchtune_gradnorm.records.writer import RecordWriter, new_run_id

logger = logging.getLogger(__name__)


class Journal:
    """Make it on all ranks. Rank zero prints, and the first rank with an `output_dir` writes.

    A record that cannot be written costs a warning, never the run.

    Attributes:
        facts: What the `start` record holds. It is written with the first step.
        verdict: The latest, which is stored once more at the end.
    """

    def __init__(
        self, ranks: Ranks, output_dir: str | os.PathLike[str] | None, facts: Mapping[str, Any]
    ) -> None:
        self.facts, self._prints = dict(facts), ranks.is_rank_zero
        offers = ranks.all_gather_object(new_run_id() if output_dir else None)
        self.run_id = next(filter(None, offers), None)
        self._output_dir = None
        if output_dir and not any(offers[: ranks.rank]):
            self._output_dir = Path(output_dir).expanduser().absolute()  # It outlives a chdir.
        self._writer: RecordWriter | None = None
        self._has_warned = False
        self.verdict: Verdict | None = None
        self.resume(None, 0)

    def resume(self, run_id: str | None, step: int) -> None:
        """Continue the records of `run_id` after `step`, superseding any of later steps."""
        self.run_id, self._writer = run_id or self.run_id, None
        self._start: int | None = step
        self._step, self._has_ended = step, False
        self._unlogged: StepResult | None = None

    def warn(self, line: str) -> None:
        if self._prints:
            logger.warning(line)

    def record(self, result: StepResult) -> None:
        self._step, self._has_ended = result.step, False
        self._unlogged = result if result.metrics else None
        if result.incident:
            self.warn(result.incident.describe())
            self._write("incident", dataclasses.asdict(result.incident))
        if result.should_log:
            self.record_latest()
        elif self._start is not None:
            self._write(None, {})

    def record_latest(self) -> None:
        """Store the latest step's metrics even if they were not due, but never twice."""
        result, self._unlogged = self._unlogged, None
        if result:
            batch = {} if result.samples is None else {"samples_per_step": result.samples}
            self.record_metrics(result.metrics | batch)

    def record_metrics(self, metrics: Mapping[str, float]) -> None:
        """Further metrics of the latest step, such as a validation loss."""
        self._write("metrics", metrics)

    def record_other(self, kind: str, step: int, body: Mapping[str, Any]) -> None:
        self._step = step
        self._write(kind, body)

    def end(self, state: str, reason: str | None = None) -> None:
        """`state` is `finished`, `interrupted` or `failed`."""
        if not self._has_ended:
            self._has_ended = True
            self.record_latest()
            if self.verdict:
                self._write("verdict", dataclasses.asdict(self.verdict))
            self._write("end", {"state": state, "reason": reason})

    def closing_lines(self) -> list[str]:
        """For a run that has finished: its verdict, and whether some rows stand far out."""
        lines = [f"Verdict: {self.verdict.describe()}"] if self.verdict else []
        if not (self._output_dir and self.run_id) or (self.verdict and self.verdict.is_trouble):
            return lines
        store = SampleStore.of_run(self._output_dir, self.run_id)
        with contextlib.suppress(OSError, RecordsError):  # `gradnorm samples` names the cause.
            if count := Ranking(store.read()).far_out:
                rows = "1 row stands" if count == 1 else f"{count:,} rows stand"
                command = f"gradnorm samples {shlex.quote(str(self._output_dir))}"
                lines.append(f"{rows} far out in loss. To see which: {command}")
        return lines

    def end_by(self, error: BaseException | None) -> None:
        """End the run in the state that the `error` which left its loop stands for."""
        if error is None:
            self.end("finished")
        elif isinstance(error, KeyboardInterrupt | Interrupted):
            self.end("interrupted", getattr(error, "signal", "SIGINT"))
        elif isinstance(error, GradnormError):
            self.end("failed", str(error))
        else:  # Another library's message may quote the training text.
            self.end("failed", f"{type(error).__name__} was raised.")

    def abandon(self) -> None:
        """The program is done with the monitor, and has not said how the run ended."""
        if self._writer and self._writer.wrote_last():
            self.record_latest()

    def _write(self, kind: str | None, body: Mapping[str, Any]) -> None:
        """With no `kind`, only a `start` record that is still owed."""
        if not (self._output_dir and self.run_id):
            return
        try:
            self._writer = self._writer or RecordWriter(self._output_dir, self.run_id)
            if self._start is not None:
                self._writer.write("start", self._start, self.facts)
                self._start = None
            if kind:
                self._writer.write(kind, self._step, body)
        except OSError as error:
            self._writer = None  # The next one cuts off a half-written line.
            if not self._has_warned:
                self._has_warned = True
                logger.warning(
                    f"warning: the records of step {self._step} could not be written to "
                    f"{self._output_dir} ({one_line(error)}). Training goes on without them "
                    "until that is fixed."
                )
