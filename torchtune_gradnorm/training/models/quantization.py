"""Quantization-aware training, through the config's torchao `quantizer`."""

from torch import nn
from torchao.quantization.qat.fake_quantizer import FakeQuantizerBase
from torchtune.modules import peft
from torchtune.training import quantization

from torchtune_gradnorm.parsing import refusal
from torchtune_gradnorm.training.run import Run


class FakeQuantization:
    """Pass `prepare` or `prepare_lora` to the model's loader, and call `switch` at each step."""

    def __init__(self, run: Run) -> None:
        self._quantizer, self._first_step = (
            run.build("quantizer"),
            run.settings.fake_quant_after_n_steps,
        )
        self._quantizer.precision = run.world.dtype
        self._name = run.cfg.quantizer._component_
        if "qat" not in (quantization.get_quantizer_mode(self._quantizer) or ""):
            fix = "it cannot train; use Int8DynActInt4WeightQATQuantizer or another QAT quantizer."
            raise refusal("quantizer", self._name, fix)
        self._is_on = True

    def prepare(self, model: nn.Module) -> None:
        self._quantizer.prepare(model)

    def prepare_lora(self, model: nn.Module) -> None:
        for name, layer in model.named_modules():
            if isinstance(layer, peft.DoRALinear) or (
                isinstance(layer, peft.LoRALinear) and (layer.use_bias or layer._quantize_base)
            ):
                fix = f"torchtune's QAT layer has no bias, DoRA or NF4, and {name} needs one; "
                raise refusal("quantizer", self._name, fix + "use lora_finetune_distributed.")
        # torchtune's layer asserts a config class that torchao 0.15's quantizers no longer give,
        # so the layers are made without fake quantizers and get them afterwards.
        quantization.swap_lora_linear_with_qat(model)
        configs = {
            "activation_fake_quantizer": self._quantizer.get_activation_fake_quantize_config(),
            "weight_fake_quantizer": self._quantizer.get_weight_fake_quantize_config(),
        }
        for layer in [m for m in model.modules() if isinstance(m, peft.QATLoRALinear)]:
            size = configs["weight_fake_quantizer"].group_size
            if layer.in_dim % size:
                raise refusal("quantizer.groupsize", size, f"use a divisor of {layer.in_dim}.")
            for attribute, config in configs.items():
                if config is not None:
                    setattr(layer, attribute, FakeQuantizerBase.from_config(config))

    def switch(self, model: nn.Module, steps_done: int) -> None:
        """Off before `fake_quant_after_n_steps`, and on from then."""
        if (wanted := steps_done >= self._first_step) != self._is_on:
            self._is_on = wanted
            for module in model.modules():
                if isinstance(module, FakeQuantizerBase):
                    module.enabled = wanted
