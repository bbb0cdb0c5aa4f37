"""When a run saves its state, and which of its saves it keeps."""

import contextlib
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor
from torch.utils._pytree import tree_leaves

from torchtune_gradnorm.errors import (
    CheckpointError,
    DivergenceError,
    GradnormError,
    Interrupted,
    NonFiniteGradientError,
)
from torchtune_gradnorm.monitor import StepResult
from torchtune_gradnorm.monitor.reduce.shards import local_shard
from torchtune_gradnorm.monitor.reduce.sums import SQUARES, local_sums
from torchtune_gradnorm.training.checkpoint.files import bytes_of, free_space, readable_size
from torchtune_gradnorm.training.checkpoint.shards import Shards
from torchtune_gradnorm.training.checkpoint.step_state import StepCheckpoint, newest_sound
from torchtune_gradnorm.training.config.settings import Settings
from torchtune_gradnorm.training.signals import SIGNALS, StopSignals, resume_command
from torchtune_gradnorm.training.world import World, gathered

logger = logging.getLogger(__name__)

_LEAST_TIME_BETWEEN_CLOCK_SAVES = 60  # Times the last one's duration, so they cost under 2%.
_ASKED_FOR = ("steps", "epoch")  # Saves for other reasons go when the run ends well.


class Stateful(Protocol):
    @property
    def steps_done(self) -> int: ...

    def state_dict(self) -> dict[str, Any]: ...


class Saver:
    """Saves between steps: every N of them, by the clock, at an epoch's end, or on a signal.

    Every rank makes the same calls. Training pauses while the shards are written, or with
    `enable_async_checkpointing` only copied. One thread then syncs, commits and prunes, in order.
    """

    _trainer: Stateful

    def __init__(self, settings: Settings, world: World, folder: Path) -> None:
        self._settings, self._world, self._folder = settings, world, folder
        self.ranks = world.patient_ranks()  # Of its own, as the thread's collectives use it.
        self._thread = ThreadPoolExecutor(1, "checkpoint", initializer=world.select_device)
        self._pending: Future[None] | None = None
        self._signals = StopSignals()
        self._facts: Mapping[str, Any] = {}
        self._saved_step: int | None = None
        # The newest save, until a step that starts from its weights has been applied.
        self._unproven: StepCheckpoint | None = None
        self._in_trouble = False
        self._rolls_back = settings.options.on_divergence == "rollback"
        self._next_clock_save = float("inf")
        self._is_step_save_due = False
        self.can_save: Callable[[], bool] = lambda: (
            True
        )  # Saves and signals wait while it is false.

    def begin(
        self,
        trainer: Stateful,
        facts: Mapping[str, Any],
        resumed: StepCheckpoint | None,
        export_size: int,
    ) -> None:
        """`facts` go into each manifest. `export_size` is that of an epoch's weights, in bytes."""
        self._export_size = export_size
        self._trainer, self._facts, self._unproven = trainer, facts, resumed
        self._saved_step = trainer.steps_done
        self._wind_clock(0.0)
        self._signals.listen()
        if self._rolls_back and not resumed:  # There must always be one to go back to.
            self._saved_step = None
            self.save("rollback")

    def last_sound(self, before_step: int) -> StepCheckpoint | None:
        """For a rollback. The checkpoints from `before_step` on are removed."""
        self.wait()

        def remove_later() -> None:
            self._thread.submit(lambda: None).result()  # Marks and pruning come first.
            complete = self._complete()
            for checkpoint in complete[1:]:
                if checkpoint.step >= before_step or checkpoint.is_doubtful:
                    checkpoint.remove()

        self._world.on_rank_zero(remove_later)
        found, _ = newest_sound(self._folder, self._world)
        self._saved_step = found.step if found else None
        self._unproven, self._in_trouble = found, False
        return found

    def requests(self) -> list[int]:
        """What this rank asks for. `serve` takes the sums over the ranks."""
        if not self.can_save():
            return [0] * (1 + len(SIGNALS))
        clock_is_due = self._world.is_rank_zero and time.monotonic() >= self._next_clock_save
        signalled = (int(self._signals.received == s) for s in SIGNALS)
        return [int(clock_is_due and self._leaves_room()), *signalled]

    def _leaves_room(self) -> bool:
        """A save that nobody asked for must not take the room that the trained weights need."""
        state = self._trainer.state_dict()
        tensors = tree_leaves([state["model"], state["optimizer"]["state"]])
        needed = bytes_of(t for t in tensors if isinstance(t, Tensor)) + self._export_size
        if (free := free_space(self._folder)) < needed:
            logger.warning(
                f"warning: {self._folder} has {readable_size(free)} free, and a checkpoint and the "
                f"trained weights need {readable_size(needed)}. Training goes on without this "
                "checkpoint."
            )
            self._wind_clock(0.0)
        return free >= needed

    def serve(self, requests: Sequence[int]) -> None:
        """Raises `Interrupted`, once the state is safe, if any rank has had a signal."""
        clock_is_due, *signalled = requests
        for received in (s for s, ranks in zip(SIGNALS, signalled, strict=True) if ranks):
            self.save("signal")
            self.wait()
            if not (step := self._trainer.steps_done):
                raise Interrupted(
                    f"Stopped by {received.name} before the first step.", received.name
                )
            command = resume_command(self._settings.resume_from_checkpoint)
            line = f"Stopped by {received.name}, and saved step {step}. To resume: {command}"
            raise Interrupted(line, received.name)
        if clock_is_due:
            self.save("clock")

    def after_step(self, result: StepResult, *, is_calm: bool) -> None:
        """`is_calm` is false while the loss is high."""
        heeds_loss = self._settings.options.on_divergence in ("stop", "rollback")
        is_nonfinite = result.incident and result.incident.kind == "nonfinite"
        if is_nonfinite or (heeds_loss and not is_calm):
            self._in_trouble = True
            self._doubt_unproven()
        elif not result.skipped:
            self._in_trouble = False
            if proven := self._unproven:
                self._unproven = None
                self._on_rank_zero_later(lambda: proven.set_doubtful(False))
                self._on_rank_zero_later(lambda: self._prune(trusts_newest=True))
        if (interval := self._settings.save_every_n_steps) and result.step % interval == 0:
            self._is_step_save_due = True
        if self._is_step_save_due and self.can_save():
            self._is_step_save_due = False
            self.save("steps")

    def end_epoch(self, *, is_last: bool) -> None:
        """Before its weights are exported."""
        _clock, *signalled = self._world.all_reduce_counts(*self.requests())
        self.serve([0, *signalled])
        self.refuse_unsound(must_have_trained=is_last)
        if not is_last:
            self.save("epoch")

    def refuse_unsound(self, *, must_have_trained: bool = False) -> None:
        state = self._trainer.state_dict()
        steps, weights = state["monitor"]["steps"], state["model"]
        sums = local_sums(
            [local_shard(w.detach()) if w.requires_grad else None for w in weights.values()]
        )
        counts = self._world.all_reduce_counts(*(~sums[:, SQUARES].isfinite()).tolist())
        if broken := [name for name, ranks in zip(weights, counts, strict=True) if ranks]:
            raise CheckpointError(
                f"After step {steps}, {broken[0]} is not finite, so these weights were not saved: "
                "lower optimizer.lr, and keep on_nonfinite_grad=skip."
            )
        if must_have_trained and state["monitor"]["skipped_steps"] == steps:
            raise CheckpointError(
                f"All {steps} steps were skipped, so nothing was learned and no weights were "
                "saved: the lines above say why each was."
            )

    def save(self, reason: str) -> None:
        """`reason` is `steps`, `clock`, `epoch`, `signal`, `rollback` or `failure`."""
        self.wait()
        checkpoint = StepCheckpoint.at(self._folder, self._trainer.steps_done)
        if checkpoint.step == self._saved_step:
            return
        started = time.monotonic()
        self.refuse_unsound()
        state = self._trainer.state_dict()
        shards = Shards(state.pop("model"), state.pop("optimizer"))
        mesh = [self._world.dp_size, self._world.tp_size] if shards.is_rank_bound else None
        manifest = {**self._facts, "reason": reason, "bound_to_mesh": mesh, "state": state}
        is_doubtful, written = self._in_trouble, Future[bool]()

        def write_and_commit() -> None:
            try:
                gathered(self.ranks, checkpoint.begin)
                shards.write(checkpoint.path, self.ranks)
                written.set_result(True)
                if self._world.is_rank_zero:
                    checkpoint.set_doubtful(is_doubtful)
                checkpoint.commit(manifest, self.ranks)
            except CheckpointError as error:
                self._saved_step = None
                if self._world.is_rank_zero:
                    checkpoint.remove()
                self.ranks.barrier()
                if reason != "clock":
                    raise
                if self._world.is_rank_zero:
                    logger.warning(f"warning: {error} Training goes on without this checkpoint.")
            finally:
                self._wind_clock(time.monotonic() - started)
                if not written.done():
                    written.set_result(False)

        in_background = self._settings.enable_async_checkpointing and reason in (
            "steps",
            "clock",
            "epoch",
        )
        if in_background:
            shards.copy_to_host()
        self._saved_step, self._unproven = checkpoint.step, checkpoint
        self._next_clock_save = float("inf")
        self._pending = self._thread.submit(write_and_commit)
        self._on_rank_zero_later(lambda: self._prune(trusts_newest=False))
        if not (in_background or written.result()):
            self.wait()

    def wait(self) -> None:
        """Until the last save counts. Raises, on all ranks, if it was asked for and failed."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def close(self, error: BaseException | None) -> None:
        try:
            with contextlib.suppress(Exception) if error else contextlib.nullcontext():
                self.wait()
            if isinstance(error, NonFiniteGradientError | DivergenceError):
                self._doubt_unproven()
            elif not (error or self._in_trouble):
                self._on_rank_zero_later(self._remove_unasked_for)
        finally:
            self._thread.shutdown()
            self._signals.close()

    def _doubt_unproven(self) -> None:
        if unproven := self._unproven:
            self._on_rank_zero_later(lambda: unproven.set_doubtful(True))

    def _wind_clock(self, last_duration: float) -> None:
        minutes = self._settings.save_every_n_minutes
        if minutes and not self._settings.save_every_n_steps:
            if self._rolls_back:  # A rollback loses all steps since the last save.
                minutes = min(minutes, 1)
            interval = max(60 * minutes, _LEAST_TIME_BETWEEN_CLOCK_SAVES * last_duration)
            self._next_clock_save = time.monotonic() + interval

    def _on_rank_zero_later(self, work: Callable[[], None]) -> None:
        if self._world.is_rank_zero:
            self._thread.submit(work)

    def _complete(self) -> list[StepCheckpoint]:
        return [c for c in StepCheckpoint.all_in(self._folder) if c.is_complete]

    def _prune(self, *, trusts_newest: bool) -> None:
        """Keep the last few, and the newest one that is known to be sound."""
        complete = self._complete()
        sound = [c for c in (complete if trusts_newest else complete[:-1]) if not c.is_doubtful]
        for checkpoint in complete[: -self._settings.keep_last_n_checkpoints]:
            if checkpoint not in sound[-1:]:
                checkpoint.remove()

    def _remove_unasked_for(self) -> None:
        for checkpoint in self._complete():
            with contextlib.suppress(GradnormError):
                if checkpoint.manifest()["reason"] not in _ASKED_FOR:
                    checkpoint.remove()
        self._prune(trusts_newest=True)
        with contextlib.suppress(OSError):
            StepCheckpoint.at(self._folder, 0).path.parent.rmdir()
