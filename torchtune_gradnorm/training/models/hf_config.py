"""Holding a model to the `config.json` beside its weights, which is exported with it unchanged."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import DictConfig
from torch import nn
from torchtune.modules import TiedLinear, TransformerDecoder

from torchtune_gradnorm.errors import SettingError
from torchtune_gradnorm.training.config import components

HF_CONFIG_KEY = "hf_config"

# For each of config.json's names, what torchtune's builders call it.
_ARGUMENTS = {
    "num_hidden_layers": "num_layers",
    "hidden_size": "embed_dim",
    "num_attention_heads": "num_heads",
    "num_key_value_heads": "num_kv_heads",
    "intermediate_size": "intermediate_dim",
    "rms_norm_eps": "norm_eps",
    "rope_theta": "rope_base",
    "rope_scaling.factor": "scale_factor",
}
# Of Llama 3's scaling, with the attribute of torchtune's module for each.
_ROPE_BANDS = {
    "low_freq_factor": "low_freq_factor",
    "high_freq_factor": "high_freq_factor",
    "original_max_position_embeddings": "old_context_len",
}
# For each `model_type` that torchtune has, the checkpointer's that order its q and k rows rightly.
_LLAMA_LAYOUT = ("LLAMA2", "LLAMA3", "LLAMA3_2", "MISTRAL", "GEMMA", "REWARD")
_LAYOUTS = {
    "llama": ("LLAMA3", *_LLAMA_LAYOUT),
    "mistral": ("MISTRAL", *_LLAMA_LAYOUT),
    "gemma": ("GEMMA", *_LLAMA_LAYOUT),
    "gemma2": ("GEMMA2",),
    "qwen2": ("QWEN2",),
    "phi3": ("PHI3_MINI", "PHI4"),
}


@dataclass(frozen=True)
class HFConfig:
    path: Path
    values: dict[str, Any]

    def refuse_other_layout(self, model_type: str) -> None:
        """Another family's converter may load every weight, and leave rows in the wrong order."""
        fitting = _LAYOUTS.get(self.values.get("model_type", ""), (model_type,))
        if model_type not in fitting:
            raise SettingError(
                f"The checkpointer has model_type={model_type}, and {self.path} has model_type="
                f"{self.values['model_type']}: use that family's config, which has {fitting[0]}."
            )

    def unreadable_as(self, model_type: str, cause: str) -> SettingError:
        return SettingError(
            f"{self.path} has model_type={self.values.get('model_type')}, which torchtune cannot "
            f"load as the checkpointer's model_type={model_type} (it {cause}): use a model of the "
            "config's family, or that model's own config from `tune ls`."
        )

    def hold_to(
        self, model: nn.Module, key: str, section: DictConfig, say: Callable[[str], None]
    ) -> None:
        """Refuse a model that differs, which the config's section `key` has just built."""
        decoder = getattr(model, "decoder", model)
        if not isinstance(decoder, TransformerDecoder):
            return
        stated, built = self._stated(), _built(decoder)
        if decoder is not model:  # A fusion model counts its layers and its tokens in two parts.
            del built["num_hidden_layers"], built["vocab_size"]
        differing = [name for name in built if not _same(built[name], stated.get(name))]
        arguments = inspect.signature(components.find(key, section._component_)).parameters
        # Stock's Phi-4 and LoRA Code Llama have the wrong base, and no argument to correct it.
        if section._component_.startswith("torchtune.") and all(
            name in ("rope_theta", "rms_norm_eps") and _ARGUMENTS[name] not in arguments
            for name in differing
        ):
            for name in differing:
                _set_constant(decoder, name, stated[name])
                say(
                    f"Using {name}={stated[name]} from {self.path}, not the {built[name]} of "
                    f"{section._component_}."
                )
        elif differing:
            ours = {name: _ARGUMENTS.get(name, name) for name in differing}
            fix = "use a builder that fits this model, or another folder"
            if all(argument in arguments for argument in ours.values()):
                fix = "set " + " ".join(f"{key}.{ours[name]}={stated[name]}" for name in differing)
                fix += ", or change that file too if you mean it"
            has = ", ".join(f"{ours[name]}={built[name]}" for name in differing)
            wanted = ", ".join(f"{name}={stated[name]}" for name in differing)
            raise SettingError(f"{key} has {has}, but {self.path} has {wanted}: {fix}.")

    def _stated(self) -> dict[str, Any]:
        """In `_built`'s terms, with what transformers takes a missing key to mean."""
        stated = dict(self.values.get("text_config") or self.values)
        # transformers 5 moved the base and the scaling into `rope_parameters`.
        rope = (stated.get("rope_parameters") or {}) | (stated.get("rope_scaling") or {})
        default_base = 10_000 if stated.get("model_type") in _LAYOUTS else None
        stated["rope_theta"] = rope.get("rope_theta", stated.get("rope_theta", default_base))
        kind = rope.get("rope_type", rope.get("type"))
        stated["rope_scaling"] = None  # Llama 3's kind is compared by its numbers.
        if kind == "llama3":
            stated |= {f"rope_scaling.{name}": value for name, value in rope.items()}
        elif kind in (None, "default", "dynamic"):  # Dynamic scaling begins beyond the context.
            stated["rope_scaling.factor"] = 1
        else:
            stated["rope_scaling"] = kind
        if activation := stated.get("hidden_activation") or stated.get("hidden_act"):
            stated["hidden_act"] = _family(activation)
        return stated


def _built(model: TransformerDecoder) -> dict[str, Any]:
    """By config.json's names. What a model of the user's own does not show is None."""

    def first(attribute: str) -> Any:
        values = (getattr(module, attribute, None) for module in model.layers.modules())
        return next((value for value in values if value is not None), None)

    vocabulary = getattr(model.tok_embeddings, "num_embeddings", None)
    built = {
        "num_hidden_layers": len(model.layers),
        "vocab_size": vocabulary,
        "hidden_size": first("embed_dim"),
        "num_attention_heads": first("num_heads"),
        "num_key_value_heads": first("num_kv_heads"),
        "head_dim": first("head_dim"),
        "intermediate_size": _width(first("w1")),
        "rms_norm_eps": getattr(model.norm, "eps", None),
    }
    if isinstance(model.output, TiedLinear) or _width(model.output) == vocabulary:  # No classifier.
        built["tie_word_embeddings"] = isinstance(model.output, TiedLinear)
    if isinstance(activation := first("activation"), nn.Module):
        built["hidden_act"] = _family(type(activation).__name__)
    for rope in _ropes(model)[:1]:
        built["rope_theta"] = rope.base
        built["rope_scaling.factor"] = getattr(rope, "scale_factor", 1)
        built |= {f"rope_scaling.{k}": getattr(rope, v, None) for k, v in _ROPE_BANDS.items()}
        if type(rope).__module__.startswith("torchtune."):
            built["rope_scaling"] = "llama3" if built["rope_scaling.factor"] != 1 else "none"
    return built


def _set_constant(model: TransformerDecoder, name: str, value: float) -> None:
    if name == "rope_theta":
        for rope in _ropes(model):
            rope.base = value
            rope.rope_init()
    else:
        for norm in (module for module in model.modules() if type(module) is type(model.norm)):
            norm.eps = value


def _ropes(model: nn.Module) -> list[Any]:
    return [m for m in model.modules() if hasattr(m, "rope_init") and hasattr(m, "base")]


def _width(linear: Any) -> int | None:
    return getattr(linear, "out_features", getattr(linear, "out_dim", None))


def _family(activation: str) -> str:
    """Gemma's files say `gelu` for the tanh approximation too."""
    name = activation.lower().replace("swish", "silu")
    return "gelu" if "gelu" in name else name


def _same(built: Any, stated: Any) -> bool:
    if isinstance(built, int | float) and isinstance(stated, int | float):
        return math.isclose(built, stated, rel_tol=1e-6)  # Some files hold float32 values.
    return built is None or stated is None or built == stated
