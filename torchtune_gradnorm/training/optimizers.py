"""The config's optimizer and schedule, with a state that loads on any number of ranks."""

import copy
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer
from torchtune import training

from torchtune_gradnorm.monitor.names import parameter_names
from torchtune_gradnorm.parsing import is_unset, refusal
from torchtune_gradnorm.training.checkpoint.fingerprint import EXECUTION_KEYS, TUNABLE_KEYS
from torchtune_gradnorm.training.run import Run


class Optimizers:
    """`all` has one optimizer, or with `optimizer_in_bwd` one for each parameter."""

    def __init__(self, run: Run, model: nn.Module, planned_steps: int) -> None:
        self._run, self._names, self._planned_steps = run, parameter_names(model), planned_steps
        trained = [parameter for parameter in self._names if parameter.requires_grad]
        self.all: list[Optimizer]
        if run.settings.optimizer_in_bwd:
            self.all = [run.build("optimizer", [parameter]) for parameter in trained]
            training.register_optim_in_bwd_hooks(model, dict(zip(trained, self.all, strict=True)))
        else:
            self.all = [run.build("optimizer", _by_mesh(trained))]
        _refuse_schedule_free(run, self.all[0])
        first = next(iter(self._groups()))
        self._configured = {key: copy.deepcopy(first[key]) for key in TUNABLE_KEYS if key in first}
        self._start_schedule(0)

    @property
    def configured_lr(self) -> float:
        return float(self._configured["lr"])

    def _peak_lr(self) -> float:
        return self.configured_lr * self._run.progress.lr_factor

    def _start_schedule(self, steps_done: int) -> None:
        self._scheduler = None
        if not is_unset(self._run.cfg.get("lr_scheduler")):
            for group in self._groups():
                group["initial_lr"] = self._peak_lr()
            self._scheduler = self._run.build(
                "lr_scheduler",
                self.all[0],
                num_training_steps=self._planned_steps,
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
        """This rank's live state by parameter name, and the settings that all groups share."""
        state = {}
        for optimizer in self.all:
            parameters = _parameters(optimizer)
            for index, entry in sorted(optimizer.state_dict()["state"].items()):
                state[self._names[parameters[index]]] = entry
        group = self.all[0].state_dict()["param_groups"][0]
        return {"state": state, "settings": {k: v for k, v in group.items() if k != "params"}}

    def clear(self) -> None:
        """Free the state, so that loading another needs no room for both."""
        for optimizer in self.all:
            optimizer.state.clear()

    def load_state_dict(self, saved: Mapping[str, Any], steps_done: int) -> None:
        """The schedule has no state of its own, and follows from `steps_done`."""
        settings = {k: v for k, v in saved["settings"].items() if k not in EXECUTION_KEYS}
        if self._run.resumed and self._run.progress.lr_factor == 1:
            self._say_what_the_config_changed(settings)
        settings.pop("initial_lr", None)
        for optimizer in self.all:
            names = [self._names[parameter] for parameter in _parameters(optimizer)]
            own = {
                at: saved["state"][name] for at, name in enumerate(names) if name in saved["state"]
            }
            groups = [
                group | settings | copy.deepcopy(self._configured)
                for group in optimizer.state_dict()["param_groups"]
            ]
            optimizer.load_state_dict({"state": own, "param_groups": groups})
        for group in self._groups() if self._run.progress.lr_factor != 1 else ():
            _set_lr(group, self._peak_lr())
        self._start_schedule(steps_done)

    def _say_what_the_config_changed(self, saved: dict[str, Any]) -> None:
        before = saved | {"lr": saved.get("initial_lr", saved["lr"])}
        for key, now in self._configured.items():
            if key in before and not _same(before[key], now):
                self._run.say(
                    f"Using the config's optimizer.{key}={now}, not the checkpoint's {before[key]}."
                )


def _refuse_schedule_free(run: Run, optimizer: Optimizer) -> None:
    """Its `eval()` swaps in the weights to keep. Without that, we would save the wrong ones."""
    if all(callable(getattr(optimizer, mode, None)) for mode in ("train", "eval")):
        fix = (
            "a schedule-free optimizer trains other weights than those to validate and save, "
            "and these recipes do not swap them; use torch.optim.AdamW with an lr_scheduler."
        )
        raise refusal("optimizer", run.cfg.optimizer._component_, fix)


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
