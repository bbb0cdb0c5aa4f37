"""A run's lifetime, progress and logging."""

import contextlib
import dataclasses
import logging
import shlex
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from omegaconf import DictConfig, OmegaConf
from torch import nn
from torchtune import training
from tqdm import tqdm

from torchtune_gradnorm.errors import (
    CheckpointError,
    DivergenceError,
    Interrupted,
    NonFiniteGradientError,
)
from torchtune_gradnorm.monitor import StepResult
from torchtune_gradnorm.monitor.journal import Journal
from torchtune_gradnorm.monitor.names import parameter_names
from torchtune_gradnorm.parsing import refusal
from torchtune_gradnorm.records.verdict import Verdict
from torchtune_gradnorm.training.checkpoint import resume
from torchtune_gradnorm.training.checkpoint.files import bytes_of
from torchtune_gradnorm.training.checkpoint.fingerprint import (
    EXECUTION_KEYS,
    TUNABLE_KEYS,
    Fingerprint,
)
from torchtune_gradnorm.training.checkpoint.folder import OutputFolder
from torchtune_gradnorm.training.checkpoint.saver import Saver
from torchtune_gradnorm.training.checkpoint.step_state import StepCheckpoint
from torchtune_gradnorm.training.config import components
from torchtune_gradnorm.training.config.settings import KNOWN_KEYS, Settings
from torchtune_gradnorm.training.loggers import MetricLogger
from torchtune_gradnorm.training.profiling import Profiler
from torchtune_gradnorm.training.progress import Progress
from torchtune_gradnorm.training.randomness import seed_all
from torchtune_gradnorm.training.rollback import plan_rollback
from torchtune_gradnorm.training.world import World

if TYPE_CHECKING:
    from torchtune_gradnorm.training.trainer import Trainer

logger = logging.getLogger(__name__)

_KEPT_ON_RESUME = (training.SEED_KEY, training.MAX_STEPS_KEY)


class Run:
    """What a recipe is given.

    Attributes:
        cfg: The whole config, your own keys included.
        settings: Its plain keys, typed and checked.
        world: The device, the dtype and the ranks.
        progress: The epoch, and how many of its batches are done.
        resumed: The checkpoint that this run resumes from, until `Trainer` has loaded it.
        inputs: The folders that weights are read from, which are never set aside.
    """

    model_keys: tuple[str, ...] = ("model", "teacher_model")
    known_keys: tuple[str, ...] = KNOWN_KEYS

    def __init__(self, cfg: DictConfig, name: str) -> None:
        self.cfg, self.settings = cfg, Settings.from_config(cfg)
        self.world = World(self.settings)
        whose = f"torchtune-gradnorm {version('torchtune-gradnorm')}'s"
        self.say(f"Running {whose} {name} recipe on {self.world.size} x {self.world.device.type}.")
        components.refuse_unknown(cfg)
        logging.getLogger("torchtune.utils._logging").setLevel(logging.WARNING)
        self.samples_per_step = self._global_batch_size()

        checkpointer = cfg.get("checkpointer") or {}
        self.folder = OutputFolder(
            Path(checkpointer.get("output_dir", self.settings.output_dir)), self.world
        )
        self.inputs: set[Path] = set()
        self.progress = Progress()
        self.resumed = resume.find_checkpoint(
            self.settings.resume_from_checkpoint,
            self.folder,
            self.world,
            checkpointer.get("recipe_checkpoint"),
            self.say,
        )
        self._take_over(self.resumed)
        if (self.settings.seed or 0) >= 2**32 - self.world.size:
            raise refusal("seed", self.settings.seed, "use a number below 4 billion.")
        self.seed: int = training.set_seed(
            self.settings.seed, self.settings.cudnn_deterministic_mode
        )

        facts = dataclasses.asdict(self.settings.options) | {
            "recipe": name,
            "rate_key": "optimizer.lr",
            "dtype": self.settings.dtype,
            "ranks": self.world.size,
            "samples_per_step": self.samples_per_step,
            "seed": self.seed,
            "optimizer": OmegaConf.select(cfg, "optimizer._component_"),
            "optimizer.lr": OmegaConf.select(cfg, "optimizer.lr"),
            "optimizer.weight_decay": OmegaConf.select(cfg, "optimizer.weight_decay"),
            "lr_scheduler.num_warmup_steps": OmegaConf.select(cfg, "lr_scheduler.num_warmup_steps"),
            "model": OmegaConf.select(cfg, f"{self.model_keys[0]}._component_"),
            "model.lora_rank": OmegaConf.select(cfg, "model.lora_rank"),
            "epochs": self.settings.epochs,
        }
        self.journal = Journal(self.world.ranks, self.settings.output_dir, facts)
        self.saver = Saver(self.settings, self.world, self.folder.path)
        self._metric_logger: MetricLogger | None = None
        self.world.on_rank_zero(self._open_metric_logger)
        self._profiler = Profiler(cfg.get("profiler"), self.world)
        self._bar = tqdm(disable=True)
        self._has_begun = False

    def _global_batch_size(self) -> int:
        micro_batches = self.settings.gradient_accumulation_steps * self.world.dp_size
        return self.settings.batch_size * micro_batches

    def _open_metric_logger(self) -> None:
        self._metric_logger = MetricLogger(self.build("metric_logger"), self.cfg)

    def _take_over(self, checkpoint: resume.Checkpoint | None) -> None:
        """Refuse a checkpoint of another run, and keep what a resume must not change."""
        manifest = checkpoint.manifest() if checkpoint else {}
        self.fingerprint = Fingerprint(manifest.get("fingerprint", {}))
        self.fingerprint.add(
            "the global batch (batch_size x gradient_accumulation_steps x ranks)",
            self.samples_per_step,
        )
        self.fingerprint.add("shuffle", self.settings.shuffle)
        for key in (*self.model_keys, "optimizer"):
            may_change = (*TUNABLE_KEYS, *EXECUTION_KEYS) if key == "optimizer" else ()
            self.fingerprint.add_section(key, self.cfg.get(key), may_change=may_change)
        if not checkpoint:
            return

        self.progress = resume.progress_after(checkpoint, self.folder)
        if (done := self.progress.epoch) >= self.settings.epochs and not self._is_requeued():
            raise refusal(
                "epochs",
                self.settings.epochs,
                f"the checkpoint has already run {done}; ask for more.",
            )
        kept = {key: manifest[key] for key in _KEPT_ON_RESUME}
        for key, value in kept.items():
            if getattr(self.settings, key) not in (None, value):
                self.say(f"Keeping the checkpoint's {key}={value}, not the config's.")
        self.settings = dataclasses.replace(self.settings, **kept)
        steps = f" and {n} steps" if (n := self.progress.batches_done) else ""
        self.say(f"Resuming after {done} of {self.settings.epochs} epochs{steps}.")

    def _is_requeued(self) -> bool:
        """A job with `auto` may be started again after its end, and then has nothing left to do."""
        return self.settings.resume_from_checkpoint == "auto"

    def build(self, key: str, *args: Any, **kwargs: Any) -> Any:
        """The config's component `key`, as `torchtune.config.instantiate` builds it."""
        return components.build(key, self.cfg.get(key), *args, **kwargs)

    def say(self, line: str) -> None:
        """Print a line once, not once a rank."""
        if self.world.is_rank_zero:
            logger.info(line)

    def seed_step(self) -> None:
        """Dropout then goes on after a resume as it would have, with no random state to store."""
        seed_all(self.seed, self.progress.epoch, self.progress.batches_done, self.world.dp_rank)

    def begin(self, trainer: "Trainer", model: nn.Module) -> None:
        """`Trainer` calls this when all is built, and so no setting can be refused any more."""
        settings, resumed, self._trainer = self.settings, self.resumed, trainer
        self.journal.facts["planned_steps"] = trainer.planned_steps
        fresh = trainer.state_dict()
        if isinstance(resumed, StepCheckpoint):
            self._load(resumed, self.progress)
        elif resumed:
            parameters = {name: p for p, name in parameter_names(model).items()}
            trainer.load_state_dict(
                resumed.load(fresh, parameters, trainer.steps_per_epoch, self.world)
            )

        adapters_only = settings.save_adapter_weights_only
        export_size = bytes_of(fresh["model"].values() if adapters_only else model.parameters())

        def clear_the_way() -> None:
            if not settings.overwrite_output_dir and settings.epochs > self.progress.epoch:
                self.folder.refuse_if_full(export_size)
            self._clear_the_way(resumed)

        self.world.on_rank_zero(clear_the_way)
        facts = {
            training.SEED_KEY: self.seed,
            training.MAX_STEPS_KEY: settings.max_steps_per_epoch,
            "steps_per_epoch": trainer.steps_per_epoch,
            "fingerprint": self.fingerprint.parts,
        }
        step_checkpoint = resumed if isinstance(resumed, StepCheckpoint) else None
        self.saver.begin(trainer, facts, step_checkpoint, export_size)
        self.resumed, self._has_begun = None, True  # An epoch's checkpoint holds whole tensors.

    def epochs(self, steps_per_epoch: int) -> Iterator[int]:
        """The epochs still to run, each with its own progress bar."""
        if self.world.device.type not in ("cpu", "mps"):
            training.cleanup_before_training()
        self._profiler.start()
        while (epoch := self.progress.epoch) < self.settings.epochs:
            self._bar = tqdm(
                desc=f"Epoch {epoch + 1}/{self.settings.epochs}",
                initial=self.progress.batches_done,
                total=steps_per_epoch,
                disable=not self.world.is_rank_zero,
            )
            yield epoch
            self._bar.close()
            if self.progress.epoch == epoch:  # Or a rollback has gone back further.
                self.progress.epoch, self.progress.batches_done = epoch + 1, 0
        self._profiler.stop()

    def log(self, result: StepResult) -> None:
        """Show a step, and store its metrics and the run's state if they are due.

        Call it on all ranks, with the result of `Trainer.step`.
        """
        shown = {"loss": result.metrics.get("loss"), "grad_norm": result.norm}
        self._bar.set_postfix({k: v for k, v in shown.items() if v is not None}, refresh=False)
        self._bar.update()
        if self._metric_logger and result.should_log:
            if self.settings.log_peak_memory_stats and self.world.device.type not in ("cpu", "mps"):
                memory = training.get_memory_stats(self.world.device)
                result = dataclasses.replace(result, metrics=result.metrics | memory)
            self._metric_logger.log(result.metrics, result.step)
        self.journal.record(result)
        self._profiler.step()
        health = self._trainer.monitor.health
        if self.settings.options.on_divergence == "rollback" and health.judge.has_diverged:
            self._roll_back(health.verdict)
        else:
            self.saver.after_step(result, is_calm=health.judge.is_calm)

    def _roll_back(self, verdict: Verdict) -> None:
        trainer = self._trainer
        if not (checkpoint := self.saver.last_sound(verdict.step or 0)):
            raise DivergenceError(
                f"With no checkpoint to go back to, the run has {verdict.describe()}"
            )
        progress, incident = plan_rollback(
            verdict,
            self.progress,
            resume.progress_after(checkpoint, self.folder),
            step=trainer.steps_done,
            saved_step=checkpoint.step,
            steps_per_epoch=trainer.steps_per_epoch,
            lr=trainer.optimizers.configured_lr,
        )
        trainer.optimizers.clear()
        self._load(checkpoint, progress)
        self.world.on_rank_zero(lambda: checkpoint.amend_progress(progress.state_dict()))
        self.world.on_rank_zero(lambda: self._clear_the_way(checkpoint))
        self.journal.record(StepResult(step=checkpoint.step, incident=incident))
        self._bar.n = progress.batches_done

    def _load(self, checkpoint: StepCheckpoint, progress: Progress) -> None:
        state = checkpoint.load(self._trainer.state_dict()["model"], self.world, self.saver.ranks)
        self._trainer.load_state_dict(state | {"progress": progress.state_dict()})

    def _clear_the_way(self, checkpoint: resume.Checkpoint | None) -> None:
        delete = self.settings.overwrite_output_dir
        resume.clear_the_way(
            self.folder, checkpoint, self.progress.epoch, self.inputs, delete=delete
        )

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        self._bar.close()
        try:
            if self._has_begun and not error:
                self.saver.refuse_unsound(must_have_trained=True)
                self.saver.wait()
                self.world.on_rank_zero(self.folder.wait)
        except BaseException as late_error:
            error = late_error
            raise
        finally:
            self._close(error)

    def _close(self, error: BaseException | None) -> None:
        if self._has_begun:
            self.journal.end_by(error)
        self.saver.close(error)
        with contextlib.suppress(CheckpointError):  # Only after another error, which matters more.
            self.folder.wait()
        if self._metric_logger:
            self._metric_logger.close(error)
        self.folder.close()
        if not error:
            for line in self.journal.closing_lines():
                self.say(line)
            verdict = self.journal.verdict
            ending = "Finished, but not healthy" if verdict and verdict.is_trouble else "Done"
            command = shlex.join(["gradnorm", "report", str(self.cfg.output_dir)])
            self.say(f"{ending}. To see the gradients: {command}")
        # After other errors, the other ranks may never come.
        is_on_all_ranks = isinstance(
            error, Interrupted | CheckpointError | DivergenceError | NonFiniteGradientError
        )
        if not error or (is_on_all_ranks and self._has_begun):
            self.world.on_rank_zero(lambda: None)
            self.world.close()
