"""torchtune's profiler, with CUDA's memory history recorded over its active steps."""

import torch
from omegaconf import DictConfig
from torchtune import training

from torchtune_gradnorm.training.world import World


class Profiler:
    def __init__(self, section: DictConfig | None, world: World) -> None:
        keywords = {str(k): v for k, v in (section or {}).items() if k != "_component_"}
        self._profiler, self._steps, self._recorded = training.DummyProfiler(), 0, range(0)
        if keywords.get("enabled"):
            self._profiler, chosen = training.setup_torch_profiler(**keywords)
            if chosen.profile_memory and world.is_rank_zero and world.device.type == "cuda":
                first = chosen.wait_steps + chosen.warmup_steps
                self._recorded = range(first, first + chosen.active_steps)

    def start(self) -> None:
        self._profiler.start()
        self._switch_memory_history()

    def step(self) -> None:
        self._profiler.step()
        self._steps += 1
        self._switch_memory_history()

    def stop(self) -> None:
        self._profiler.stop()

    def _switch_memory_history(self) -> None:
        if (wanted := self._steps in self._recorded) != (self._steps - 1 in self._recorded):
            torch.cuda.memory._record_memory_history(enabled="all" if wanted else None)
