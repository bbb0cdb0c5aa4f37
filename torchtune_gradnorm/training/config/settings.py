"""The config's plain keys, typed and checked before anything is loaded."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import MISSING, Field, dataclass, field, fields
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig, OmegaConf

from torchtune_gradnorm.errors import SettingError
from torchtune_gradnorm.monitor.in_backward import IN_BACKWARD_FIX
from torchtune_gradnorm.monitor.options import OPTION_KEYS, Options
from torchtune_gradnorm.parsing import (
    choice,
    flag,
    fraction,
    is_unset,
    limit,
    refusal,
    whole_number,
)
from torchtune_gradnorm.training.config.spelling import refuse_near_misses

_VALIDATION_KEYS = ("dataset_val", "batch_size_val", "run_val_every_n_steps")
_CHECKPOINT_KEYS = (
    "save_every_n_steps",
    "save_every_n_minutes",
    "keep_last_n_checkpoints",
    "overwrite_output_dir",
)
OUR_KEYS = (
    *(key for key in OPTION_KEYS if key != "log_every_n_steps"),
    *_VALIDATION_KEYS,
    *_CHECKPOINT_KEYS,
)
COMPONENT_KEYS = (
    *("model", "tokenizer", "checkpointer", "dataset", "dataset_val", "collate_fn", "loss"),
    *("optimizer", "lr_scheduler", "metric_logger", "profiler", "tensor_parallel_plan"),
    *("teacher_model", "teacher_checkpointer", "kd_loss", "ref_checkpointer", "quantizer"),
)


def config_key(parse: Callable[[str, Any], Any], default: Any = MISSING) -> Any:
    return field(default=default, metadata={"parse": parse})


def parse_keys(keys: Sequence[Field[Any]], cfg: DictConfig) -> dict[str, Any]:
    """The values that `cfg` gives for these `config_key` fields."""
    values = {}
    for key in keys:
        if not is_unset(value := cfg.get(key.name)):
            values[key.name] = key.metadata["parse"](key.name, value)
        elif key.default is MISSING:
            raise refusal(key.name, value, "give it a value in the config or the command.")
    return values


def _one_of(*choices: str) -> Callable[[str, Any], str]:
    return functools.partial(choice, choices=choices)


def _names(_key: str, value: Any) -> list[str]:
    return [value] if isinstance(value, str) else list(value)


def _flag_or_auto(key: str, value: Any) -> bool | str:
    if str(value).strip().lower() == "auto":
        return "auto"
    try:
        return flag(key, value)
    except SettingError:
        raise refusal(
            key, value, "use True, False or auto. The run finds its checkpoint."
        ) from None


_zero_or_more = functools.partial(whole_number, least=0)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Each field but `options` is the config key of that name. A null takes the default, but
    turns `save_every_n_minutes` off.
    """

    options: Options
    output_dir: Path = config_key(lambda _, value: Path(str(value)).absolute())
    device: str | None = config_key(lambda _, value: str(value).strip().lower(), None)
    dtype: str = config_key(_one_of("bf16", "fp32", "fp64"), "fp32")
    seed: int | None = config_key(_zero_or_more, None)
    cudnn_deterministic_mode: str | int | None = config_key(lambda _, value: value, None)
    epochs: int = config_key(whole_number)
    max_steps_per_epoch: int | None = config_key(whole_number, None)
    batch_size: int = config_key(whole_number)
    gradient_accumulation_steps: int = config_key(whole_number, 1)
    shuffle: bool = config_key(flag, True)
    batch_size_val: int | None = config_key(whole_number, None)
    run_val_every_n_steps: int | None = config_key(whole_number, None)
    resume_from_checkpoint: bool | str = config_key(_flag_or_auto, False)
    save_every_n_steps: int | None = config_key(whole_number, None)
    save_every_n_minutes: float | None = config_key(
        functools.partial(limit, off="no such saves"), 30.0
    )
    keep_last_n_checkpoints: int = config_key(whole_number, 2)
    overwrite_output_dir: bool = config_key(flag, False)
    enable_async_checkpointing: bool = config_key(flag, False)
    save_adapter_weights_only: bool = config_key(flag, False)
    low_cpu_ram: bool = config_key(flag, False)
    optimizer_in_bwd: bool = config_key(flag, False)
    compile: bool = config_key(flag, False)
    enable_activation_checkpointing: bool = config_key(flag, False)
    enable_activation_offloading: bool = config_key(flag, False)
    ac_mode: str | None = config_key(_one_of("full", "selective"), None)
    ac_option: int = config_key(_zero_or_more, 1)
    fsdp_cpu_offload: bool = config_key(flag, False)
    fsdp_reshard_after_forward: bool = config_key(flag, True)
    custom_sharded_layers: list[str] | None = config_key(_names, None)
    tensor_parallel_dim: int = config_key(whole_number, 1)
    log_peak_memory_stats: bool = config_key(flag, False)
    kd_ratio: float = config_key(fraction, 0.5)
    fake_quant_after_n_steps: int = config_key(_zero_or_more, 0)

    @classmethod
    def from_config(cls, cfg: DictConfig) -> "Settings":
        if missing := min(OmegaConf.missing_keys(cfg), default=None):
            raise SettingError(f"{missing} has no value: add {missing}=... to the command.")
        refuse_near_misses(cfg, KNOWN_KEYS, OUR_KEYS)
        values = parse_keys(fields(cls)[1:], cfg)
        if is_unset(cfg.get("save_every_n_minutes", True)):
            values["save_every_n_minutes"] = None
        options = Options(**{key: cfg[key] for key in OPTION_KEYS if cfg.get(key) is not None})
        settings = cls(options=options, **values)
        settings._refuse_conflicts(cfg)
        return settings

    def _refuse_conflicts(self, cfg: DictConfig) -> None:
        if self.optimizer_in_bwd:
            self.options.refuse_step_changes(IN_BACKWARD_FIX)
            if (steps := self.gradient_accumulation_steps) > 1:
                fix = "optimizer_in_bwd steps at every backward; set optimizer_in_bwd=False."
                raise refusal("gradient_accumulation_steps", steps, fix)
            if self.fsdp_cpu_offload and torch.__version__ < "2.13":
                fix = (
                    f"with optimizer_in_bwd, torch {torch.__version__} steps before the gradients "
                    "have reached the CPU; install torch 2.13, or set optimizer_in_bwd=False."
                )
                raise refusal("fsdp_cpu_offload", True, fix)
        if self.enable_activation_offloading and not self.enable_activation_checkpointing:
            fix = "it also needs enable_activation_checkpointing=True."
            raise refusal("enable_activation_offloading", True, fix)
        if self.run_val_every_n_steps and is_unset(cfg.get("dataset_val")):
            raise refusal(
                "run_val_every_n_steps",
                self.run_val_every_n_steps,
                "add a dataset_val, or set it to null.",
            )
        if (size := self.tensor_parallel_dim) > 1:
            if "lora_rank" in cfg.model or cfg.get("quantizer"):
                fix = "torch cannot split LoRA or QAT layers; set tensor_parallel_dim=1."
                raise refusal("tensor_parallel_dim", size, fix)
            if not cfg.get("tensor_parallel_plan"):
                plan = "torchtune.models.llama3.base_llama_tp_plan"
                fix = f"add a plan, such as tensor_parallel_plan._component_={plan}."
                raise refusal("tensor_parallel_dim", size, fix)
        optimizer = OmegaConf.select(cfg, "optimizer._component_", default="")
        if optimizer.endswith("CPUOffloadOptimizer"):
            fix = (
                "it moves gradients away before they can be measured or clipped; use a paged "
                "optimizer, a _distributed recipe with fsdp_cpu_offload, or TORCHTUNE_GRADNORM=0."
            )
            raise refusal("optimizer", optimizer, fix)

    def refuse_unfit(self, device_type: str, world_size: int) -> None:
        """Refuse what cannot work on this device, or on this many ranks."""
        for key in ("enable_activation_offloading", "fsdp_cpu_offload"):
            if getattr(self, key) and device_type != "cuda":
                raise refusal(key, True, f"it needs a CUDA device; set {key}=False.")
        if self.compile and device_type == "npu":
            raise refusal("compile", True, "an NPU cannot compile; set compile=False.")
        if world_size % self.tensor_parallel_dim:
            fix = f"use a divisor of the number of ranks, which is {world_size}."
            raise refusal("tensor_parallel_dim", self.tensor_parallel_dim, fix)
        groups = world_size // self.tensor_parallel_dim * self.gradient_accumulation_steps
        if self.options.log_noise_scale and groups == 1:
            lead = "it compares two or more parts of each batch; set"
            if self.optimizer_in_bwd:
                raise refusal("log_noise_scale", True, f"{lead} optimizer_in_bwd=False.")
            if self.batch_size == 1:
                fix = f"{lead} batch_size=2 or gradient_accumulation_steps=2."
                raise refusal("log_noise_scale", True, fix)


KNOWN_KEYS = (*OPTION_KEYS, *COMPONENT_KEYS, *(key.name for key in fields(Settings)[1:]))
