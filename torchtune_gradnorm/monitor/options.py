"""What to measure and how to react: the config keys, which are also `GradMonitor`'s keywords."""

import difflib
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from torchtune_gradnorm import parsing

# What other trainers call the limit.
_CLIP_ALIASES = (
    "max_grad_norm",
    "max_norm",
    "clip_grad",
    "clip_norm",
    "grad_clip",
    "grad_clip_norm",
    "grad_norm_clip",
    "gradient_clipping",
    "gradient_clip_val",
    "clip_gradient_norm",
)

# What is measured at `grad_stats_every_n_steps`.
_STATS_KEYS = ("log_layer_norms", "log_optimizer_metrics", "log_noise_scale", "log_activations")


@dataclass(kw_only=True)
class Options:
    """docs/keys.md gives the meaning of each. Values may be typed loosely, as in a config."""

    clip_grad_norm: float | None = None
    log_grad_norm: bool = True
    log_layer_norms: bool = False
    log_optimizer_metrics: bool = False
    log_noise_scale: bool = False
    log_activations: bool = False
    log_every_n_steps: int = 1
    grad_stats_every_n_steps: int | None = None
    grad_stats_by: str = "parameter"
    on_nonfinite_grad: str = "skip"
    on_grad_spike: str = "warn"
    grad_spike_ratio: float = 5.0
    on_divergence: str = "warn"
    update_rounding: str = "nearest"
    log_sample_losses: bool = True
    store_sample_text: bool = False

    def __post_init__(self) -> None:
        self.clip_grad_norm = parsing.limit("clip_grad_norm", self.clip_grad_norm)
        for key in ("log_grad_norm", "log_sample_losses", "store_sample_text", *_STATS_KEYS):
            setattr(self, key, parsing.flag(key, getattr(self, key)))
        self.grad_spike_ratio = parsing.ratio("grad_spike_ratio", self.grad_spike_ratio)
        self._parse_interval("log_every_n_steps", default=1)
        self._parse_interval("grad_stats_every_n_steps", default=self.log_every_n_steps)
        for key, choices in {
            "grad_stats_by": ("parameter", "block"),
            "on_nonfinite_grad": ("skip", "raise", "ignore"),
            "on_grad_spike": ("warn", "clip", "skip", "ignore"),
            "update_rounding": ("nearest", "stochastic"),
            "on_divergence": ("warn", "stop", "rollback", "ignore"),
        }.items():
            setattr(self, key, parsing.choice(key, getattr(self, key), choices))

    def _parse_interval(self, key: str, default: int) -> None:
        value = getattr(self, key)
        setattr(self, key, default if parsing.is_unset(value) else parsing.whole_number(key, value))

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> "Options":
        """Like the constructor, but an unknown keyword is refused with the right name."""
        for key, value in keywords.items():
            if key not in OPTION_KEYS:
                meant = near_miss(key, OPTION_KEYS) or f"one of {', '.join(OPTION_KEYS)}"
                raise parsing.refusal(key, value, f"there is no such option; use {meant}.")
        return cls(**keywords)

    def measures_stats(self, step: int) -> bool:
        return (
            any(getattr(self, key) for key in _STATS_KEYS)
            and step % (self.grad_stats_every_n_steps or 1) == 0
        )

    def logs(self, step: int) -> bool:
        return step % self.log_every_n_steps == 0 or self.measures_stats(step)

    def measures_norm(self, step: int) -> bool:
        return (
            self.clip_grad_norm is not None
            or self.on_nonfinite_grad != "ignore"
            or self.on_grad_spike != "ignore"
            or (self.log_grad_norm and self.logs(step))
            or ((self.log_layer_norms or self.log_noise_scale) and self.measures_stats(step))
        )

    def refuse_rollback(self) -> None:
        """For loops that are not ours."""
        if self.on_divergence == "rollback":
            fix = "only the recipes can go back to a checkpoint; use stop."
            raise parsing.refusal("on_divergence", "rollback", fix)

    def refuse_step_changes(self, reason: str) -> None:
        """For set-ups in which the weights change before the norm is known."""
        if self.clip_grad_norm not in (None, math.inf):
            raise parsing.refusal(
                "clip_grad_norm", self.clip_grad_norm, f"{reason} clip_grad_norm=null."
            )
        if self.on_grad_spike in ("clip", "skip"):
            raise parsing.refusal(
                "on_grad_spike", self.on_grad_spike, f"{reason} on_grad_spike=warn."
            )


OPTION_KEYS = tuple(field.name for field in fields(Options))


def near_miss(key: str, known: Iterable[str]) -> str | None:
    """The known key that `key` was probably meant to be."""

    def letters(name: str) -> str:
        return re.sub(r"[-_. ]", "", name.lower())

    if letters(key) in map(letters, _CLIP_ALIASES):
        return "clip_grad_norm"
    meanings = {letters(name): name for name in known}
    for name in meanings.values():
        if sorted(key.lower().split("_")) == sorted(name.split("_")):
            return name
    matches = difflib.get_close_matches(letters(key), meanings, n=1, cutoff=0.84)
    return meanings[matches[0]] if matches else None
