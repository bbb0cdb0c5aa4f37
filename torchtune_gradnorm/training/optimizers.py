"""The config's optimizer and schedule, with a state that loads on any number of ranks."""

import warnings
from collections.abc import Iterable
from typing import Any, cast

import numpy as np
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only
from torchtune import training

from torchtune_gradnorm.core.layout import clean_name, parameter_names
from torchtune_gradnorm.parsing import is_unset, refusal
from torchtune_gradnorm.training.run import Run


class Optimizers:
    """`all` has one optimizer, or with `optimizer_in_bwd` one for each parameter."""

    def __init__(self, run: Run, model: nn.Module, *, steps_done: int, total_steps: int) -> None:
        self._run, self._names = run, parameter_names(model)
        trained = [parameter for parameter in self._names if parameter.requires_grad]
        self.all: list[Optimizer]
        if run.settings.optimizer_in_bwd:
            self.all = [run.build("optimizer", [parameter]) for parameter in trained]
            training.register_optim_in_bwd_hooks(model, dict(zip(trained, self.all, strict=True)))
        else:
            self.all = [run.build("optimizer", _by_mesh(trained))]
        if training.OPT_KEY in run.saved:
            self._load(run.saved.pop(training.OPT_KEY))

        self._scheduler = None
        if not is_unset(run.cfg.get("lr_scheduler")):
            for group in self._groups():
                group.setdefault("initial_lr", float(group["lr"]))
            self._scheduler = run.build(
                "lr_scheduler",
                self.all[0],
                num_training_steps=total_steps,
                last_epoch=steps_done - 1,
            )
            self._share_lr()

    @property
    def lr(self) -> float:
        return float(self.all[0].param_groups[0]["lr"])

    def zero_grad(self) -> None:
        for optimizer in self.all:
            optimizer.zero_grad(set_to_none=True)

    def advance_schedule(self) -> None:
        if self._scheduler:
            with warnings.catch_warnings():  # A skipped first step is no wrong order of calls.
                warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
                self._scheduler.step()
            self._share_lr()

    def _groups(self) -> Iterable[dict[str, Any]]:
        return (group for optimizer in self.all for group in optimizer.param_groups)

    def _share_lr(self) -> None:
        for optimizer in self.all[1:]:
            _set_lr(optimizer.param_groups[0], self.lr)

    def state_dict(self) -> dict[str, Any]:
        """Whole tensors by parameter name, on the first rank's CPU. Call it on all ranks."""
        state = {}
        for optimizer in self.all:
            parameters = _parameters(optimizer)
            for index, entry in sorted(optimizer.state_dict()["state"].items()):
                whole = {key: self._gathered(optimizer, value) for key, value in entry.items()}
                state[self._names[parameters[index]]] = whole
        group = self.all[0].state_dict()["param_groups"][0] | {"params": [*self._names.values()]}
        return {"state": state, "param_groups": [group]}

    def _gathered(self, optimizer: Optimizer, value: Any) -> Any:
        world = self._run.world
        if isinstance(value, DTensor):
            if type(optimizer).__module__.startswith("torchao."):
                # Low-bit shards cannot be joined, so each rank's is kept as it is.
                shards = [None] * world.size if world.is_first else None
                dist.gather_object(value.to_local().cpu(), shards, dst=0)
                return shards
            value = cast(DTensor, value.to(world.device)).full_tensor()
        return tree_map_only(Tensor, Tensor.cpu, value) if world.is_first else None

    def _load(self, saved: dict[str, Any]) -> None:
        """Stock keys its state by position or by name, in one optimizer or one a parameter."""
        parts = [(saved, [*self._names.values()])]
        if "param_groups" not in saved:
            parts = [(part, [clean_name(name)]) for name, part in saved.items()]
        state = {
            names[int(key)] if str(key).isdigit() else key: entry
            for part, names in parts
            for key, entry in part["state"].items()
        }
        # How the step is run is the config's choice, since the device may have changed.
        chosen = ("params", "fused", "foreach", "capturable")
        settings = {k: v for k, v in parts[0][0]["param_groups"][0].items() if k not in chosen}
        self._leave_out_what_the_config_changed(settings)
        for optimizer in self.all:
            own = {
                index: {
                    k: self._scattered(parameter, v)
                    for k, v in state[self._names[parameter]].items()
                }
                for index, parameter in enumerate(_parameters(optimizer))
                if self._names[parameter] in state
            }
            groups = [group | settings for group in optimizer.state_dict()["param_groups"]]
            optimizer.load_state_dict({"state": own, "param_groups": groups})

    def _leave_out_what_the_config_changed(self, saved: dict[str, Any]) -> None:
        """A lower learning rate is the usual way on from a run that diverged."""
        before, now = (
            saved | {"lr": saved.get("initial_lr", saved["lr"])},
            next(iter(self._groups())),
        )
        for key in ("lr", "betas", "eps", "weight_decay", "momentum"):
            if key in before and key in now and not _same(before[key], now[key]):
                self._run.say(
                    f"Using the config's optimizer.{key}={now[key]}, "
                    f"not the checkpoint's {before[key]}."
                )
                del saved[key]
                if key == "lr":
                    saved.pop("initial_lr", None)

    def _scattered(self, parameter: Any, value: Any) -> Any:
        world = self._run.world
        if isinstance(value, list):
            if len(value) != world.size:
                fix = f"a low-bit optimizer's state cannot be cut anew; use {len(value)} ranks."
                raise refusal("resume_from_checkpoint", True, fix)
            own, layout = value[world.ranks.rank], (parameter.device_mesh, parameter.placements)
            return DTensor.from_local(
                own, *layout, shape=parameter.shape, stride=parameter.stride()
            )
        if isinstance(parameter, DTensor) and getattr(value, "shape", None) == parameter.shape:
            layout = parameter.device_mesh, parameter.placements
            return distribute_tensor(value, *layout, src_data_rank=None)
        return value


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _same(first: Any, second: Any) -> bool:
    """torchao keeps its rate as a float32 tensor, and a config gives lists for tuples."""
    return first == second or np.array_equal(np.float32(first), np.float32(second))


def _set_lr(group: dict[str, Any], lr: float) -> None:
    if isinstance(group["lr"], Tensor):  # torchao's optimizers insist that it stays one.
        group["lr"].fill_(lr)
    else:
        group["lr"] = lr


def _by_mesh(parameters: list[Tensor]) -> list[Any]:
    """Groups, if need be: a multi-tensor step cannot mix meshes, and tensor parallelism does."""
    groups: dict[object, list[Tensor]] = {}
    for parameter in parameters:
        groups.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    return [{"params": group} for group in groups.values()] if len(groups) > 1 else parameters
