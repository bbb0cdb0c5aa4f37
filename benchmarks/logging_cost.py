"""What it costs to log one step of SmolLM2 with all flags on: 1,900 values."""

import random
import tempfile
from pathlib import Path

from torchtune.training import metric_logging

from torchtune_gradnorm.records.writer import RecordWriter
from torchtune_gradnorm.training.loggers import log_metrics

from common import compare, medians, silenced

metrics = {f"l2_norm/grad/layers.{n}.attn.q_proj.weight": random.random() for n in range(1900)}
with tempfile.TemporaryDirectory() as folder, silenced():
    records = RecordWriter(Path(folder), "run")
    times = {"Records": medians({"ours": lambda: records.write("metrics", 1, metrics)}, 9)}
    for name in ("DiskLogger", "StdoutLogger", "TensorBoardLogger"):
        logger = getattr(metric_logging, name)(*[folder] * (name != "StdoutLogger"))
        flush = logger._writer.flush if name == "TensorBoardLogger" else lambda: None
        contenders = {
            "ours": lambda logger=logger, flush=flush: (log_metrics(logger, metrics, 1), flush()),
            "stock": lambda logger=logger, flush=flush: (logger.log_dict(metrics, 1), flush()),
        }
        times[f"`{name}`"] = medians(contenders, rounds=9)
        logger.close()
for name, taken in times.items():
    compare("1,900 values", name, taken)
