"""Following a model's trained parameters as they are frozen, unfrozen, resized or replaced."""

import gc
import logging
import operator
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from torchtune_gradnorm.errors import SettingError
from torchtune_gradnorm.monitor.experts import Experts
from torchtune_gradnorm.monitor.names import parameter_names
from torchtune_gradnorm.monitor.reduce.parameters import LocalParameter
from torchtune_gradnorm.monitor.reduce.replicas import shardings
from torchtune_gradnorm.monitor.stages import Stages

logger = logging.getLogger(__name__)


class WatchedParameters:
    """The trainable parameters that `optimizers` hold, and with `whole_model` all others too.

    Attributes:
        all: In the model's order. It stays the same object until one of them changes.
        tensors: The `tensor` of each.
        placements: Those of each, or none at all if there is no DTensor among them.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        *,
        whole_model: bool = False,
        experts: Experts | None = None,
    ) -> None:
        self._model, self._optimizers, self._whole_model = model, optimizers, whole_model
        self._experts = experts or Experts()
        self._names: dict[Tensor, str] = {}
        self.all: Sequence[LocalParameter] = []
        self.tensors: list[Tensor] = []
        self._has_warned = False
        self._find(self._held())

    def refresh(self, *, sizes: bool) -> None:
        """Call it after backward. A parameter that is resized in place is seen only with `sizes`.

        Raises:
            SettingError: If the optimizers hold parameters that the model no longer uses.
        """
        held = self._held()
        if not (
            _are_same(held, self._known_held)
            and _are_same(self._members(), self._known_members)
            and (not sizes or list(map(Tensor.numel, self.tensors)) == self._sizes)
            and self._trainable() == self._known_trainable
        ):
            self._find(held)
        if left_out := [name for p, name in self._not_held.items() if p.grad is not None]:
            self._refuse_replaced(left_out)
            if not (
                self._whole_model or self._has_warned or (dist.is_initialized() and dist.get_rank())
            ):
                self._has_warned = True
                more = f" and {len(left_out) - 1} more" if left_out[1:] else ""
                logger.warning(
                    f"warning: the gradient norm leaves out {left_out[0]}{more}, which the "
                    "monitor's optimizer does not hold. Give the monitor all optimizers as a list."
                )

    def _held(self) -> list[Tensor]:
        """An optimizer also steps a frozen parameter that still has a gradient."""
        groups = (group for optimizer in self._optimizers for group in optimizer.param_groups)
        return [
            p for group in groups for p in group["params"] if p.requires_grad or p.grad is not None
        ]

    def _members(self) -> list[object]:
        """The values of all `_member_tables`. A walk in Python would take longer than the norm."""
        return gc.get_referents(*self._member_tables)

    def _trainable(self) -> list[bool]:
        return [p.requires_grad for p in self._not_held] if self._whole_model else []

    def _find(self, held: list[Tensor]) -> None:
        names, is_held = parameter_names(self._model), set(held)
        self._not_held = {p: name for p, name in names.items() if p not in is_held}
        self._holds_none = is_held.isdisjoint(names)
        # One that has left the model keeps its name. FSDP2 swaps them out until it reshards.
        for tensor in held:
            names.setdefault(tensor, self._names.get(tensor, f"outside_model.{len(names)}"))
        self._held_names = {names[tensor] for tensor in held}
        tensors = [
            p
            for p, name in names.items()
            if p in is_held
            or (self._whole_model and p.requires_grad and name not in self._held_names)
        ]
        self._sizes = list(map(Tensor.numel, tensors))
        self.tensors = tensors
        self._names = {tensor: names[tensor] for tensor in tensors}
        found = map(LocalParameter, self._names.values(), self._sizes, tensors, shardings(tensors))
        if isinstance(self._model, Stages):
            found = map(self._model.placed, found)
        self.all = self._experts.placed(found)

        placements = [parameter.sharding.placements for parameter in self.all]
        self.placements = placements if any(placements) else []

        modules = list(self._model.modules())
        self._member_tables: list[Any] = [
            table for m in modules for table in (m._parameters, m._modules)
        ]
        self._known_held, self._known_members = held, self._members()
        self._known_trainable = self._trainable()

    def _refuse_replaced(self, left_out: Sequence[str]) -> None:
        if replaced := [name for name in left_out if name in self._held_names]:
            raise SettingError(
                f"The model's {replaced[0]} was replaced, and the optimizer still holds the old "
                "one, so it is not trained: make the optimizer after the model is resized, "
                "loaded or sharded, or swap the parameter in its param_groups too."
            )
        if self._holds_none and all(p.grad is None for p in self._known_held):
            raise SettingError(
                "The optimizer holds none of the model's parameters, and has no gradients: "
                "make it after the model is wrapped or sharded."
            )


def _are_same(first: Sequence[object], second: Sequence[object]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))
