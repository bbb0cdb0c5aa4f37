"""A PPO rollout and its update beside stock's, on SmolLM2's shape cut to six layers.

python benchmarks/ppo.py gsm8k.jsonl
"""

import argparse
import json
from importlib.util import find_spec
from pathlib import Path

import torch
from omegaconf import OmegaConf
from whole_step import HERE, compare_with_stock

from torchtune_gradnorm.demo import random_weights

from common import smollm2

RECIPE = "ppo_full_finetune_single_device"


def prompts(tokenizer, data_files):
    questions = (json.loads(line)["question"] for line in Path(data_files).read_text().splitlines())
    ids = (tokenizer.encode(question, add_bos=False, add_eos=False) for question in questions)
    return [{"tokens": tokens, "labels": tokens} for tokens in ids]


def ppo_config(_recipe, args, folder):
    stock = Path(find_spec("torchtune").origin).parent.parent / "recipes/configs"
    cfg = OmegaConf.load(stock / "mistral/7B_full_ppo_low_memory.yaml")
    ours = OmegaConf.load(HERE.parent / "configs/smollm2_135m.yaml")
    cfg.policy_model = ours.model | {"num_layers": 6}
    classifier = "torchtune.models.mistral.mistral_classifier"
    cfg.reward_and_value_model = cfg.policy_model | {"_component_": classifier, "num_classes": 1}
    del cfg.reward_and_value_model.scale_factor
    (start := Path(folder, "start")).mkdir()
    for model, keys in {
        "policy_model": ("checkpointer", "ref_policy_checkpointer"),
        "reward_and_value_model": ("value_checkpointer", "reward_checkpointer"),
    }.items():
        torch.save(random_weights(cfg[model], 0), start / f"{model}.pt")
        for key in keys:
            cfg[key]._component_ = "torchtune.training.FullModelTorchTuneCheckpointer"
            cfg[key].update(checkpoint_dir=str(start), checkpoint_files=[f"{model}.pt"])
    cfg.tokenizer = {
        "_component_": ours.tokenizer._component_,
        "path": f"{smollm2()}/tokenizer.json",
    }
    cfg.dataset = {"_component_": "ppo.prompts", "data_files": str(args.data.resolve())}
    cfg.optimizer, cfg.metric_logger._component_ = (
        {"_component_": "torch.optim.AdamW", "lr": 3e-6},
        "whole_step.Clocked",
    )
    cfg.update(
        dict.fromkeys(("batch_size", "ppo_batch_size", "forward_batch_size"), args.batch_size)
    )
    cfg.update(num_steps=args.batch_size * (args.steps + 1), max_generated_tokens=24, seed=0)
    cfg.update(
        output_dir=folder, device=args.device, dtype=args.dtype, compile=False, shuffle=False
    )
    OmegaConf.save(cfg, f"{folder}/config.yaml")
    return f"{folder}/config.yaml"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="a JSON Lines file with questions")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="bf16")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=2)
    compare_with_stock(RECIPE, parser.parse_args(), make_config=ppo_config)
