"""A run's lifetime, progress and logging. It knows nothing of the model."""

import dataclasses
import logging
import random
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig
from torchtune import training
from tqdm import tqdm

from torchtune_gradnorm.core.inspector import Outcome
from torchtune_gradnorm.core.journal import Journal
from torchtune_gradnorm.parsing import refusal
from torchtune_gradnorm.training import components
from torchtune_gradnorm.training.checkpoint_folder import OUR_STATE, CheckpointFolder
from torchtune_gradnorm.training.loggers import log_metrics
from torchtune_gradnorm.training.profiling import Profiler
from torchtune_gradnorm.training.settings import Settings
from torchtune_gradnorm.training.world import World

logger = logging.getLogger(__name__)


class Run:
    """What a recipe is given.

    Attributes:
        cfg: The whole config, your own keys included.
        settings: Its plain keys, typed and checked.
        world: The device, the dtype and the ranks.
        saved: The recipe state that this run resumes from. Empty in a new run.
    """

    def __init__(self, cfg: DictConfig, name: str) -> None:
        self.cfg, self.settings = cfg, Settings.from_config(cfg)
        self.world = World(self.settings)
        whose = f"torchtune-gradnorm {version('torchtune-gradnorm')}'s"
        self.say(f"Running {whose} {name} recipe on {self.world.size} x {self.world.device.type}.")
        components.refuse_unknown(cfg)
        logging.getLogger("torchtune.utils._logging").setLevel(logging.WARNING)

        checkpointer = cfg.get("checkpointer") or {}
        folder = checkpointer.get("output_dir", self.settings.output_dir)
        self.folder = CheckpointFolder(Path(folder), self.world)
        self.saved: dict[str, Any] = {}
        if self.settings.resume_from_checkpoint:
            self._resume(self.folder.load_state(checkpointer.get("recipe_checkpoint")))
        self.first_epoch: int = self.saved.get(training.EPOCHS_KEY, 0)
        if (self.settings.seed or 0) >= 2**32 - self.world.size:
            raise refusal("seed", self.settings.seed, "use a number below 4 billion.")
        self.seed: int = training.set_seed(
            self.settings.seed, self.settings.cudnn_deterministic_mode
        )

        micro_batches = self.settings.gradient_accumulation_steps * self.world.dp_size
        self.samples_per_step = self.settings.batch_size * micro_batches
        facts = dataclasses.asdict(self.settings.options) | {
            "recipe": name,
            "dtype": self.settings.dtype,
            "ranks": self.world.size,
            "samples_per_step": self.samples_per_step,
            "seed": self.seed,
        }
        self.journal = Journal(self.world.ranks, self.settings.output_dir, facts)
        self.journal.resume(self.saved.get(OUR_STATE, {}).get("run_id"))
        self._metric_logger = self.build("metric_logger") if self.world.is_first else None
        if self._metric_logger:
            self._metric_logger.log_config(cfg)
        self._profiler = Profiler(cfg.get("profiler"), self.world)
        self._bar = tqdm(disable=True)

    def _resume(self, saved: dict[str, Any]) -> None:
        if (done := saved[training.EPOCHS_KEY]) >= self.settings.epochs:
            fix = f"the checkpoint has already run {done}; ask for more."
            raise refusal("epochs", self.settings.epochs, fix)
        kept = {key: saved[key] for key in (training.SEED_KEY, training.MAX_STEPS_KEY)}
        for key, value in kept.items():
            if getattr(self.settings, key) not in (None, value):
                self.say(f"Keeping the checkpoint's {key}={value}, not the config's.")
        self.settings, self.saved = dataclasses.replace(self.settings, **kept), saved
        self.say(f"Resuming after {done} of {self.settings.epochs} epochs.")

    def build(self, key: str, *args: Any, **kwargs: Any) -> Any:
        """The config's component `key`, as `torchtune.config.instantiate` builds it."""
        return components.build(key, self.cfg.get(key), *args, **kwargs)

    def say(self, line: str) -> None:
        """Print a line once, not once a rank."""
        if self.world.is_first:
            logger.info(line)

    def epochs(self, steps_per_epoch: int) -> Iterator[int]:
        """The epochs still to run, each with its own progress bar and its own random state."""
        if self.world.device.type not in ("cpu", "mps"):
            training.cleanup_before_training()
        self._profiler.start()
        for epoch in range(self.first_epoch, self.settings.epochs):
            # Dropout then goes on after a resume as it would have, with no state to store.
            entropy = np.random.SeedSequence([self.seed, epoch, self.world.dp_rank])
            for set_seed in (torch.manual_seed, np.random.seed, random.seed):
                set_seed(int(entropy.generate_state(1)[0]))
            title = f"Epoch {epoch + 1}/{self.settings.epochs}"
            self._bar = tqdm(desc=title, total=steps_per_epoch, disable=not self.world.is_first)
            yield epoch
            self._bar.close()
        self._profiler.stop()

    def log(self, outcome: Outcome) -> None:
        """Show a step, and store it if it is due. Raises if the step ended the run."""
        shown = {"loss": outcome.metrics.get("loss"), "grad_norm": outcome.norm}
        self._bar.set_postfix({k: v for k, v in shown.items() if v is not None}, refresh=False)
        self._bar.update()
        if self._metric_logger and outcome.should_log:
            if self.settings.log_peak_memory_stats and self.world.device.type not in ("cpu", "mps"):
                outcome.metrics |= training.get_memory_stats(self.world.device)
            log_metrics(self._metric_logger, outcome.metrics, outcome.step)
        self.journal.publish(outcome)
        self._profiler.step()

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._bar.close()
        if self._metric_logger:
            self._metric_logger.close()
        self.folder.wait()
        if failure is None:  # After a failure, the other ranks may never come.
            self.say(f"Done. To see the gradients: gradnorm report {self.settings.output_dir}")
            self.world.close()
