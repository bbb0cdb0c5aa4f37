"""Where a step's outcome goes: the log, the records, and the error that ends a run."""

import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torchtune_gradnorm.core.inspector import Outcome
from torchtune_gradnorm.core.ranks import Ranks
from torchtune_gradnorm.records import RecordWriter, new_run_id, strict

logger = logging.getLogger(__name__)


class Journal:
    """Every rank has one, and the first rank's writes."""

    def __init__(self, ranks: Ranks, output_dir: Path | None, settings: Mapping[str, Any]) -> None:
        self._ranks = ranks
        self._output_dir, self._settings = output_dir and output_dir.expanduser(), settings
        self._writer: RecordWriter | None = None
        self.run_id = ranks.from_first(new_run_id()) if output_dir else None

    def resume(self, run_id: str | None) -> None:
        """Continue that run's records, from the step of the next outcome."""
        self.run_id, self._writer = run_id or self.run_id, None

    def publish(self, outcome: Outcome) -> None:
        """Raises the outcome's error, on every rank, once the first has stored its cause."""
        if self._ranks.rank == 0:
            if line := outcome.incident.describe() if outcome.incident else outcome.notice:
                logger.warning(line)
            if self._output_dir and self.run_id:
                self._store(outcome, self._output_dir, self.run_id)
        if outcome.error:
            self._ranks.from_first(None)  # The launcher kills all ranks when one of them exits.
            raise outcome.error

    def _store(self, outcome: Outcome, output_dir: Path, run_id: str) -> None:
        if self._writer is None:
            self._writer = RecordWriter(output_dir, run_id)
            self._writer.write("start", outcome.step - 1, strict(self._settings))
        if outcome.incident:
            self._writer.write("incident", outcome.step, dataclasses.asdict(outcome.incident))
        if outcome.should_log:
            batch = {} if outcome.samples is None else {"samples_per_step": outcome.samples}
            self._writer.write("metrics", outcome.step, strict(outcome.metrics | batch))
