"""What makes a run the same run, stored with each checkpoint and compared on a resume."""

import inspect
import json
import zlib
from collections.abc import Collection, Mapping
from typing import Any

import torch
from omegaconf import DictConfig, OmegaConf
from torch import Tensor

from torchtune_gradnorm.errors import SettingError
from torchtune_gradnorm.training.config import components

# A resume takes these from the config: a lower rate is the usual way on from a run that diverged.
TUNABLE_KEYS = ("lr", "betas", "eps", "weight_decay", "momentum")
# It takes these too, which say how the optimizer's step is run. The device may have changed.
EXECUTION_KEYS = ("fused", "foreach", "capturable")

_ELEMENTS_A_TENSOR = 4096  # Training changes nearly all of them, so these few tell models apart.


class Fingerprint:
    """Each part is compared as soon as it is added, so a refusal comes as early as it can.

    Args:
        saved: The `parts` of the checkpoint that this run resumes from, if any.
    """

    def __init__(self, saved: Mapping[str, Any]) -> None:
        self._saved = saved
        self.parts: dict[str, Any] = {}

    def add(self, name: str, value: Any) -> None:
        value = self.parts[name] = json.loads(json.dumps(value, default=str))
        before = self._saved.get(name, value)
        if isinstance(value, dict) and isinstance(before, dict):
            for key in value | before:
                _refuse_change(f"{name}.{key}", before.get(key), value.get(key))
        _refuse_change(name, before, value)

    def add_section(self, key: str, section: Any, *, may_change: Collection[str] = ()) -> None:
        """A `_component_` section, with its defaults, so that spelling one out changes nothing."""
        if isinstance(section, DictConfig) and "_component_" in section:
            given: Any = OmegaConf.to_container(section, resolve=True)
            component = components.find(key, given["_component_"])
            defaults = {p.name: p.default for p in inspect.signature(component).parameters.values()}
            chosen = {
                name: value
                for name, value in given.items()
                if name not in may_change and value != defaults.get(name, object())
            }
            # The QLoRA builders are partial functions, which have no name of their own.
            name = getattr(component, "__name__", given["_component_"].rpartition(".")[2])
            self.add(key, chosen | {"_component_": name})

    def add_weights(self, key: str, weights: Mapping[str, Tensor]) -> None:
        checksum = 0
        for name, weight in sorted(weights.items()):
            flat = weight.detach().reshape(-1)
            # From three places, not spread evenly, which would read all of a mapped file.
            starts = (0, len(flat) // 2, max(len(flat) - _ELEMENTS_A_TENSOR, 0))
            picked = torch.cat([flat[start : start + _ELEMENTS_A_TENSOR] for start in starts])
            checksum = zlib.crc32(f"{name}{tuple(weight.shape)}".encode(), checksum)
            # Rounded, so that a copy of the same model in bf16 is the same model.
            checksum = zlib.crc32(picked.bfloat16().float().cpu().numpy().tobytes(), checksum)
        self.add(f"the base weights of {key}", f"those with the digest {checksum:08x}")


def _refuse_change(name: str, before: Any, now: Any) -> None:
    if before != now:
        before, now = ("the default" if value is None else value for value in (before, now))
        raise SettingError(
            f"Cannot resume, because {name} changed from {before} to {now}: change it back, or "
            "start a new run with resume_from_checkpoint=False."
        )
