"""The step count, and what is to be measured at the coming step."""

from dataclasses import dataclass

from torchtune_gradnorm.monitor.options import Options


@dataclass
class Schedule:
    """Hooks hold this and not the monitor, which can then be collected and remove them."""

    options: Options
    steps_done: int = 0
    is_paused: bool = False  # Whether passes through the model are no part of a step.

    @property
    def wants_norm(self) -> bool:
        return self.options.measures_norm(self.steps_done + 1)

    @property
    def wants_layer_norms(self) -> bool:
        return self.options.log_layer_norms and self.options.measures_stats(self.steps_done + 1)

    @property
    def wants_activations(self) -> bool:
        return self.options.log_activations and self.options.measures_stats(self.steps_done + 1)

    @property
    def wants_noise_scale(self) -> bool:
        return self.options.log_noise_scale and self.options.measures_stats(self.steps_done + 1)
