"""What `import_hook` adds to torchtune's `tune` command."""

import argparse
import difflib
import os
import re
import shlex
import signal
import sys
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from torchtune_gradnorm.errors import COMMAND_VARIABLE, ONE_LINE_ERRORS, Interrupted

_PACKAGE = Path(__file__).parent.parent
_ROOT = _PACKAGE if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent  # A wheel, or a checkout.

RECIPES = {
    "full_finetune_single_device": "full_finetune.py",
    "full_finetune_distributed": "full_finetune.py",
    "lora_finetune_single_device": "lora_finetune.py",
    "lora_finetune_distributed": "lora_finetune.py",
    "knowledge_distillation_single_device": "knowledge_distillation.py",
    "knowledge_distillation_distributed": "knowledge_distillation.py",
    "lora_dpo_single_device": "lora_dpo.py",
    "lora_dpo_distributed": "lora_dpo.py",
    "full_dpo_distributed": "full_dpo.py",
    "ppo_full_finetune_single_device": "ppo_full_finetune.py",
    "qat_distributed": "qat.py",
    "qat_lora_finetune_distributed": "qat_lora_finetune.py",
}


def add_recipes(registry: ModuleType) -> None:
    """torchtune joins each `file_path` to its own folder, which an absolute path overrides."""
    for recipe in registry.get_all_recipes():
        if recipe.name in RECIPES:
            recipe.file_path = str(_ROOT / "recipes" / RECIPES[recipe.name])
        if recipe.name.startswith("full_finetune_"):
            recipe.configs += [
                registry.Config(name=f"gradnorm/{path.stem}", file_path=str(path))
                for path in sorted((_ROOT / "configs").glob("*.yaml"))
            ]


def extend_run(run: ModuleType) -> None:
    get_recipe, run_command = run.Run._get_recipe, run.Run._run_cmd

    def get_recipe_or_file(self: Any, name: str) -> Any:
        # `tune` imports a file as a module, which fails for these: torchtune owns `recipes`.
        path = Path(name)
        if path.is_file() and (path.is_absolute() or name.startswith(("recipes/", "."))):
            return run.Recipe(name, str(path.resolve()), configs=[], supports_distributed=True)
        return get_recipe(self, name)

    def run_and_explain(self: Any, args: argparse.Namespace) -> None:
        from torch.distributed.elastic.multiprocessing import SignalException
        from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

        os.environ[COMMAND_VARIABLE] = shlex.join(["tune", *sys.argv[1:]])
        if hasattr(
            signal, "SIGUSR1"
        ):  # Slurm's warning. It would kill torchrun, not reach the ranks.
            args.signals_to_handle += ",SIGUSR1"

        stock = get_recipe(self, args.recipe)
        args.recipe_args = [
            part
            for argument in args.recipe_args
            for part in (argument.split("=", 1) if argument.startswith("--config=") else [argument])
        ]
        if not stock:
            _refuse_missing_recipe(args.recipe)
        if any(re.match(r"-*nproc[-_]per[-_]node\b", argument) for argument in args.recipe_args):
            sys.exit(f"error: put --nproc_per_node N before the recipe's name, {args.recipe}.")
        if stock and stock.name not in RECIPES and "--config" in args.recipe_args[:-1]:
            name = args.recipe_args[args.recipe_args.index("--config") + 1]
            config = self._get_config(name, stock)
            config_path = run.ROOT / "recipes" / "configs" / config.file_path if config else name
            _warn_of_ignored_keys(run.ROOT / "recipes" / stock.file_path, config_path, args)
        try:
            run_command(self, args)
        except SignalException as stop:  # The ranks have said what they saved.
            sys.exit(128 + stop.sigval)
        except ChildFailedError as failure:
            # End on the ranks' own line, not on the launcher's traceback.
            for rank in failure.failures.values():
                recorded = rank.message["message"] if isinstance(rank.message, dict) else ""
                kind, _, line = recorded.partition(": ")
                if kind == Interrupted.__name__:
                    print(line, file=sys.stderr)
                    sys.exit(rank.exitcode if rank.exitcode > 0 else 128 - rank.exitcode)
                if kind in ONE_LINE_ERRORS:
                    sys.exit(f"error: {line}")
            raise

    run.Run._get_recipe, run.Run._run_cmd = get_recipe_or_file, run_and_explain


def _refuse_missing_recipe(name: str) -> None:
    """Any name that is not a stock one must be a file or a module."""
    top = re.split(r"[./]", name)[0]
    is_module = top and (Path(f"{top}.py").is_file() or Path(top).is_dir() or find_spec(top))
    if is_module or Path(name).is_file():
        return
    meant = " or ".join(difflib.get_close_matches(name.lower(), RECIPES, n=2))
    fix = f"use {meant}" if meant else "see `tune ls`"
    sys.exit(f"error: {name}: no such recipe or file; {fix}.")


def _warn_of_ignored_keys(recipe: Path, config: Path | str, args: argparse.Namespace) -> None:
    from omegaconf import OmegaConf

    from torchtune_gradnorm import parsing
    from torchtune_gradnorm.training.config.settings import OUR_KEYS

    given: Any = OmegaConf.to_container(OmegaConf.load(config))
    given |= dict(argument.split("=", 1) for argument in args.recipe_args if "=" in argument)
    source = recipe.read_text(encoding="utf-8")
    ignored = [k for k in OUR_KEYS if not parsing.is_unset(given.get(k)) and k not in source]
    if ignored:
        print(
            f"warning: {args.recipe} is torchtune's own recipe, and ignores {', '.join(ignored)}.",
            file=sys.stderr,
        )
