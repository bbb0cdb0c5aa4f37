"""What `GradMonitor` needs from a framework. docs/architecture.md shows how to add one."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from torchtune_gradnorm.monitor.reduce.parameters import LocalParameter
from torchtune_gradnorm.monitor.tied_gradients import Tie


class OptimizerState(NamedTuple):
    """The optimizers after a step.

    Attributes:
        optimizers: Unwrapped, or views that present a framework's state as a torch optimizer's.
        weights: For each parameter, the tensor that stands for it in those optimizers.
        stepped: For each parameter, whether it took part in the step.
        has_gradients: Whether `weights` still have the step's gradients.
    """

    optimizers: Sequence[Optimizer]
    weights: Sequence[Tensor]
    stepped: Sequence[bool]
    has_gradients: bool = True

    @property
    def peak_lr(self) -> float | None:
        """The rate that the user set, which a schedule scales."""
        group = self.optimizers[0].param_groups[0] if self.optimizers else {}
        return None if (lr := group.get("initial_lr", group.get("lr"))) is None else float(lr)

    @property
    def is_near_peak_lr(self) -> bool:
        peak = self.peak_lr
        return peak is not None and float(self.optimizers[0].param_groups[0]["lr"]) >= peak / 2


class GradientSource(Protocol):
    """Finds this rank's gradients, and carries out the monitor's decision. It decides nothing.

    Attributes:
        device: Where the gradients are.
        parameters: The trained parameters. It stays the same object until they change.
        cannot_skip: Why a step cannot be skipped, if it cannot.
        max_norm: A limit of the framework's that it leaves to the monitor, as `clip_grad_norm`.
        pipeline_group: Set where the framework runs a pipeline itself. It then knows its tied
            weights, and `parameters` has each on the first of its stages alone.
        ties: This rank's copies of those, for the noise scale.
    """

    device: torch.device
    parameters: Sequence[LocalParameter]
    cannot_skip: str | None = None
    max_norm: float | None = None
    pipeline_group: dist.ProcessGroup | None = None
    ties: Sequence[Tie] = ()

    def is_accumulating(self) -> bool:
        """Whether more micro-batches come before the optimizer really steps."""
        return False

    def refresh(self, *, sizes: bool) -> None:
        """Called first at each step, to bring `parameters` up to date.

        Their sizes matter only if `sizes` is set. A `SettingError` is raised on all ranks.
        """

    def loss_scale(self) -> Tensor | float | None:
        """The factor that fp16 training put on the loss, if any."""
        return None

    def local_sums(self, detail: bool) -> Tensor:
        """`reduce.sums.local_sums` of this rank's piece of each gradient, without a loss scale."""
        ...

    def gradients(self) -> Sequence[Tensor | None]:
        """Those pieces themselves, at any scale. Without them, stacked experts get no metrics."""
        return [None] * len(self.parameters)

    def micro_batches(self) -> Sequence[tuple[float, float, float]]:
        """The weight, tokens and samples of each, for steps without `add_micro_batch` calls."""
        return ()

    def clip(self, factor: float, norm: float) -> None:
        """Make the optimizer step on `factor` times the gradients, whose global norm is `norm`."""
        ...

    def note_overflow(self) -> None:
        """Some rank's gradient is not finite, so a loss scaler must back off on this one too."""

    def skip(self) -> None:
        """See to it that this step changes no weight."""
        ...

    def optimizer_state(self) -> OptimizerState: ...
