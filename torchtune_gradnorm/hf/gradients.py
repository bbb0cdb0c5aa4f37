"""Where a Trainer's gradients are without DeepSpeed: in `.grad`, on one device, DDP or FSDP2."""

from typing import Any

from torch import Tensor

from torchtune_gradnorm.monitor.parameter_gradients import ParameterGradients
from torchtune_gradnorm.monitor.reduce.sums import local_sums, unscaled
from torchtune_gradnorm.parsing import refusal


class TrainerGradients(ParameterGradients):
    """The Trainer unscales, clips and steps whatever we decide, so we work ahead of it."""

    def __init__(self, trainer: Any) -> None:
        name = str(trainer.args.optim).lower()
        if "lomo" in name or "layerwise" in name:
            fix = "it steps during backward and leaves no gradients; use another optimizer."
            raise refusal("optim", trainer.args.optim.value, fix)
        # The Trainer clips by the norm of the whole model, whether its optimizer holds all or not.
        super().__init__(trainer.model, [trainer.optimizer], whole_model=True)

    def local_sums(self, detail: bool) -> Tensor:
        return unscaled(local_sums(self.gradients(), detail=detail), self.loss_scale())

    def skip(self) -> None:
        if not self._scaler:  # A loss scaler must see the overflow, and then skips by itself.
            for parameter in self.parameters:
                parameter.tensor.grad = None
