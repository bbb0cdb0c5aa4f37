"""Loading and exporting PPO's two trained models, and building a reward or value model."""

import functools
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from torch import nn
from torchtune import training

from torchtune_gradnorm.parsing import refusal
from torchtune_gradnorm.training.checkpoint.checkpointer import load_weights, open_checkpointer
from torchtune_gradnorm.training.checkpoint.checkpoints import SHARDS, Checkpoints
from torchtune_gradnorm.training.checkpoint.epoch_state import EpochCheckpoint
from torchtune_gradnorm.training.models.loading import Weights, load_model
from torchtune_gradnorm.training.run import Run

_VALUE, _MODEL = "value_checkpointer", "reward_and_value_model"


class PPOCheckpoints(Checkpoints):
    """`load` gives the policy's weights. `save` takes those of a `ModuleDict` of both models."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        section: Any = OmegaConf.to_container(run.cfg[_VALUE], resolve=True)
        target = Path(section["output_dir"]).resolve()
        if run.folder.path not in target.parents:
            fix = f"give a folder of its own in the policy's, such as {run.folder.path / 'value'}."
            raise refusal(f"{_VALUE}.output_dir", section["output_dir"], fix)
        run.folder.other_exports.append(target)
        section["output_dir"] = str(run.folder.staging / target.relative_to(run.folder.path))
        self._value_is_exported = isinstance(run.resumed, EpochCheckpoint)
        if isinstance(run.resumed, EpochCheckpoint):
            epoch = target / run.resumed.weights_folder.name
            section["checkpoint_files"] = list(map(str, self._files(_VALUE, [], epoch, SHARDS)))
            _name_value_state(run.resumed.contents[training.OPT_KEY])
        self._value_checkpointer = open_checkpointer(run, _VALUE, DictConfig(section))

    def load_value(self) -> Weights:
        weights = load_weights(self._value_checkpointer)
        if not self._value_is_exported:
            self._run.fingerprint.add_weights(_VALUE, weights[training.MODEL_KEY])
        return weights

    def _write(self, contents: dict[str, Any], epoch: int) -> None:
        for prefix, checkpointer in (
            ("policy.", self._checkpointer),
            ("value.", self._value_checkpointer),
        ):
            own = {
                name.removeprefix(prefix): weight
                for name, weight in contents[training.MODEL_KEY].items()
                if name.startswith(prefix)
            }
            checkpointer.save_checkpoint(
                {training.MODEL_KEY: own}, epoch=epoch, intermediate_checkpoint=False
            )


def _name_value_state(saved: dict[str, Any]) -> None:
    """With `optimizer_in_bwd`, stock stores the value model's state alone, under its bare names."""
    for name in [] if "param_groups" in saved else list(saved):
        saved[f"value.{name}"] = saved.pop(name)


def load_value_model(run: Run, weights: Weights) -> nn.Module:
    """The config's `reward_and_value_model`. A language model's weights get a new output layer."""
    return load_model(run, weights, key=_MODEL, prepare=functools.partial(_fit_output, weights))


def load_reward_model(run: Run) -> nn.Module:
    key = "reward_checkpointer"
    weights = load_weights(open_checkpointer(run, key, run.cfg.get(key)))
    run.fingerprint.add_weights(key, weights[training.MODEL_KEY])
    return load_value_model(run, weights).requires_grad_(False).eval()


def _fit_output(weights: Weights, model: nn.Module) -> None:
    training.update_state_dict_for_classifier(weights[training.MODEL_KEY], model.named_parameters())
