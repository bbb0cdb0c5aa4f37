"""Sending a step's metrics to the config's `metric_logger`."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from omegaconf import DictConfig
from torchtune.training.metric_logging import TensorBoardLogger

from torchtune_gradnorm.errors import Interrupted, one_line


class MetricLogger:
    """The config's `metric_logger`, whose failure costs a warning and never the run."""

    def __init__(self, logger: Any, cfg: DictConfig) -> None:
        self._logger, self._has_warned = logger, False
        with self._surviving():
            logger.log_config(cfg)

    def log(self, metrics: Mapping[str, float], step: int) -> None:
        with self._surviving():
            log_metrics(self._logger, dict(metrics), step)

    def close(self, error: BaseException | None) -> None:
        """torchtune's `close` alone would mark a failed W&B or MLflow run as finished."""
        with self._surviving():
            if error and (wandb := getattr(self._logger, "_wandb", None)):
                wandb.finish(exit_code=1)
            if error and (mlflow := getattr(self._logger, "_mlflow", None)):
                was_stopped = isinstance(error, Interrupted | KeyboardInterrupt)
                mlflow.end_run(status="KILLED" if was_stopped else "FAILED")
            self._logger.close()

    @contextlib.contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._has_warned:
                self._has_warned = True
                logging.getLogger(__name__).warning(
                    f"warning: the metric_logger failed ({type(error).__name__}: "
                    f"{one_line(error)}). Training goes on, and the records hold every metric."
                )


def log_metrics(logger: Any, metrics: Mapping[str, float], step: int) -> None:
    if type(logger) is not TensorBoardLogger:
        logger.log_dict(metrics, step=step)
        return
    # torchtune writes an event for each value, which for per-layer metrics outlasts a GPU's step.
    from torch.utils.tensorboard.summary import scalar

    summary = scalar("", 0.0, new_style=True)
    template = summary.value.pop()
    for name, number in metrics.items():
        summary.value.append(template)
        summary.value[-1].tag, summary.value[-1].tensor.float_val[0] = name, number
    logger._writer.file_writer.add_summary(summary, step)
