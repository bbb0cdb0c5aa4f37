"""The reward of TRL's GRPO and RLOO. Their loss may rise while the policy improves, so the verdict
judges this in its place."""

from typing import Any


def reward_metrics(trainer: Any) -> dict[str, float]:
    """The latest global `reward` and `kl` since the Trainer's last log, if it has them."""
    if not hasattr(trainer, "reward_funcs"):
        return {}
    unlogged = getattr(trainer, "_metrics", {}).get("train", {})
    return {key: unlogged[key][-1] for key in ("reward", "kl") if unlogged.get(key)}
