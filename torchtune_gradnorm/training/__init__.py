"""The parts that recipes are built from. All of these are public: see docs/recipes.md."""

from torchtune_gradnorm.monitor import Mean
from torchtune_gradnorm.training.checkpoint.checkpoints import Checkpoints
from torchtune_gradnorm.training.data.batch import Batch
from torchtune_gradnorm.training.data.loader import Data
from torchtune_gradnorm.training.losses import PreferenceLoss, TokenLoss, predict
from torchtune_gradnorm.training.models.adapters import load_lora_model, lora_weights
from torchtune_gradnorm.training.models.loading import full_weights, load_frozen_model, load_model
from torchtune_gradnorm.training.models.quantization import FakeQuantization
from torchtune_gradnorm.training.run import Run
from torchtune_gradnorm.training.start import recipe
from torchtune_gradnorm.training.trainer import Trainer

__all__ = [
    "Batch",
    "Checkpoints",
    "Data",
    "FakeQuantization",
    "Mean",
    "PreferenceLoss",
    "Run",
    "TokenLoss",
    "Trainer",
    "full_weights",
    "load_frozen_model",
    "load_lora_model",
    "load_model",
    "lora_weights",
    "predict",
    "recipe",
]
