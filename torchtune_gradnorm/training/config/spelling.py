"""Config keys that nothing knows. A slip in one of ours is refused, and the rest are named."""

import difflib
import re
from collections.abc import Collection

from omegaconf import DictConfig, OmegaConf

from torchtune_gradnorm.monitor.options import near_miss
from torchtune_gradnorm.parsing import refusal

_MEANINGS = {
    "lr": "optimizer.lr",
    "learning_rate": "optimizer.lr",
    "weight_decay": "optimizer.weight_decay",
    "max_seq_len": "tokenizer.max_seq_len",
    "max_steps": "max_steps_per_epoch",
    "resume": "resume_from_checkpoint",
}


def _unknown(cfg: DictConfig, known: Collection[str]) -> list[str]:
    text = OmegaConf.to_yaml(cfg)  # A key that another one refers to has a use of its own.
    referred_to = re.findall(r"\$\{([^.\[}]+)", text)
    return [key for key in map(str, cfg) if key not in known and key not in referred_to]


def refuse_near_misses(cfg: DictConfig, known: Collection[str], ours: Collection[str]) -> None:
    for key in _unknown(cfg, known):
        meant = near_miss(key, ours)
        # dataset_eval and batch_size_a are as likely to be the user's own as to be slips.
        if meant and (not meant.endswith("_val") or sorted(key.lower()) == sorted(meant)):
            raise refusal(key, cfg.get(key), f"there is no such key; use {meant}.")


def unused_keys(cfg: DictConfig, known: Collection[str], recipe_source: str) -> list[str]:
    """The keys that the recipe's file does not name either, each with what it may have meant."""
    named = re.findall(r"""(?:cfg\.|["'])(\w+)""", recipe_source)
    unused = []
    for key in _unknown(cfg, [*known, *named]):
        close = difflib.get_close_matches(key.lower(), known, n=1, cutoff=0.8)
        meant = _MEANINGS.get(key.lower()) or "".join(close)
        unused.append(f"{key} (did you mean {meant}?)" if meant else key)
    return unused
