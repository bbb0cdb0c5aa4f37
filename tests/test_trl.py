"""TRL's SFT with LoRA, DPO and GRPO, on one process and on gloo ranks."""

import math
import os
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from test_commands import python_blocks
from test_hf import adapters, build_model, hf_name

from torchtune_gradnorm import SettingError
from torchtune_gradnorm.analysis.verdict import verdict_on
from torchtune_gradnorm.records.history import History
from torchtune_gradnorm.records.samples import SampleStore

import oracle
from ranks import launch
from runs import EVERYTHING, assert_agree, assert_same_weights, in_steps, start_weights, stored

METHODS = ("sft", "dpo", "grpo")
END = 1


def tokenizer():
    """Each token is its own number, written out."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"<{n}>": n for n in range(131)}, "<0>"))
    words.pre_tokenizer = pre_tokenizers.Split(">", "merged_with_previous")
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<0>", eos_token=f"<{END}>")


def token_rows(count=64):
    """A prompt, and two answers of unequal lengths."""
    generator = torch.Generator().manual_seed(0)
    lengths = ((3, 2 + n % 4, 5 - n % 3) for n in range(count))
    return [
        [torch.randint(2, 131, (n,), generator=generator).tolist() for n in row] for row in lengths
    ]


def dataset(method):
    from datasets import Dataset

    columns = {"sft": ["completion"], "dpo": ["chosen", "rejected"], "grpo": []}[method]
    texts = ([("<{}>" * len(ids)).format(*ids) for ids in row] for row in token_rows())
    return Dataset.from_list([dict(zip(["prompt", *columns], t, strict=False)) for t in texts])


def low_tokens(completion_ids, **_):
    return [sum(token < 40 for token in ids) for ids in completion_ids]


def brevity(completion_ids, **_):
    """As answers grow short, their lengths differ more, and that makes GRPO's loss rise."""
    return [-len(ids) for ids in completion_ids]


def build_trainer(folder, method, bad=None, reward=low_tokens, **arguments):
    """`bad` is a step whose loss is NaN on the last rank. A step has eight samples."""
    import trl

    ranks = int(os.environ.get("WORLD_SIZE", 1))
    settings = {
        "per_device_train_batch_size": 2, "gradient_accumulation_steps": 4 // ranks, "max_steps": 3,
        "max_grad_norm": 0, "logging_steps": 1, "learning_rate": 1e-3, "adam_epsilon": 1e-4,
        "lr_scheduler_type": "constant", "train_sampling_strategy": "sequential", "use_cpu": True,
        "bf16": False, "save_steps": 2, "disable_tqdm": True, "report_to": [],
    }  # fmt: skip
    model, parts = build_model(lora=method == "sft"), {}
    if method == "dpo":
        parts = {"ref_model": build_model(lora=False)}
    elif method == "grpo":
        parts = {"reward_funcs": reward}
        settings |= {"num_generations": 4, "max_completion_length": 4}

    class Troubled(getattr(trl, f"{method.upper()}Trainer")):
        def compute_loss(self, model, inputs, **keywords):
            self.batches.append((self.state.global_step, dict(inputs)))
            is_bad = self.state.global_step + 1 == bad and self.args.process_index == ranks - 1
            return super().compute_loss(model, inputs, **keywords) * (math.nan if is_bad else 1)

    config = getattr(trl, f"{method.upper()}Config")(str(folder), **settings | arguments)
    trainer = Troubled(
        model, args=config, train_dataset=dataset(method), processing_class=tokenizer(), **parts
    )
    trainer.batches = []
    return trainer


def train(folder, method, options, resume=None, **keywords):
    from torchtune_gradnorm.hf import attach

    trainer = build_trainer(folder, method, **keywords)
    if options is not None:
        attach(trainer, **options)
    trainer.train(resume_from_checkpoint=resume)
    return SimpleNamespace(
        folder=folder,
        weights=trainer.model.state_dict(),
        history=[entry for entry in trainer.state.log_history if "loss" in entry],
        batches=trainer.batches,
    )


def _cases(folder, is_alone):
    from torchtune_gradnorm.hf import attach

    runs = {}
    for method in METHODS:
        options = EVERYTHING | {"log_activations": True, "log_noise_scale": method == "sft"}
        runs[method] = train(folder / method, method, options)
        runs[f"{method} alone"] = train(folder / f"{method} alone", method, None)
        out = folder / f"{method} skip"
        train(out, method, {}, bad=2, max_steps=2)
        runs[f"{method} skip"] = train(out, method, {}, resume=True)
        if method != "sft":
            with pytest.raises(SettingError, match=f"log_noise_scale=True: {method.upper()}"):
                attach(build_trainer(folder, method), log_noise_scale=True)
    runs["padding-free"] = train(folder / "free", "sft", {}, padding_free=True, max_length=None)
    if is_alone:
        learning = {"per_device_train_batch_size": 32, "gradient_accumulation_steps": 1}
        learning |= {"max_steps": 36, "learning_rate": 3e-3, "max_grad_norm": 1, "save_steps": 36}
        learning |= {"reward": brevity, "max_completion_length": 12}
        runs["learning"] = train(folder / "learning", "grpo", {"on_divergence": "stop"}, **learning)
        del (older := build_trainer(folder, "sft"))._loss_shifts_labels
        with pytest.raises(SettingError, match=r"install transformers 5\.27"):
            attach(older)
        os.chdir(folder)
        scope = {"model": build_model(lora=False), "tokenizer": tokenizer()}
        exec(*python_blocks("docs/trl.md"), scope := scope | {"dataset": dataset("sft")})
        runs["docs"] = scope["trainer"].state.log_history
    return runs


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return {
        1: launch(0, _cases, tmp_path_factory.mktemp("one"), True),
        2: launch(2, _cases, tmp_path_factory.mktemp("two"), False),
    }


def answered(prompt, answer):
    return prompt + answer + [END], [-100] * len(prompt) + answer + [END]


def policy_gradient(model, sample):
    """On policy the ratio is 1, and its gradient that of the log-probability."""
    logits, labels = model.at_targets(*sample["response"])
    log_probs = -F.cross_entropy(logits, labels, reduction="none")
    ratios = (log_probs - log_probs.detach()).exp()
    return {"loss": (-sample["advantage"] * ratios.sum(), len(labels))}


def generated_steps(ranks):
    steps = [[], [], []]
    for step, batch in (entry for run in ranks for entry in run["grpo"].batches):
        for n, advantage in enumerate(batch["advantages"].tolist()):
            prompt = batch["prompt_ids"][n].tolist()
            answer = batch["completion_ids"][n][batch["completion_mask"][n] == 1].tolist()
            response = prompt + answer, [-100] * len(prompt) + answer
            steps[step].append({"response": response, "advantage": advantage})
    return steps


def expected(method, ranks):
    weights, samples = start_weights(), []
    for prompt, chosen, rejected in token_rows(24):
        keys = "tokens labels chosen_input_ids chosen_labels rejected_input_ids rejected_labels"
        values = answered(prompt, chosen) * 2 + answered(prompt, rejected)
        samples.append(dict(zip(keys.split(), values, strict=True)))
    model = oracle.Llama(weights | (adapters() if method == "sft" else {}))
    objective = {
        "sft": oracle.supervised,
        "dpo": oracle.preference(oracle.Llama(weights)),
        "grpo": policy_gradient,
    }[method]
    steps = generated_steps(ranks) if method == "grpo" else in_steps(samples, 8)
    return [
        {key: step[key] for key in ("loss", "grad_norm")}
        | {f"l2_norm/grad/{hf_name(n)}": step[f"l2_norm/grad/{n}"] for n in model.trained}
        for step in oracle.train(model, steps, objective, weight_decay=0)
    ]


each_case = pytest.mark.parametrize(("ranks", "method"), [(n, m) for n in (1, 2) for m in METHODS])


@each_case
def test_agrees_with_the_oracle(runs, ranks, method):
    wanted, history = expected(method, runs[ranks]), stored(runs[ranks][0][method].folder).metrics
    assert min(step["grad_norm"] for step in wanted) > 0
    assert_agree(history, wanted, keys=wanted[0].keys() - {"loss"})
    assert_agree(history, wanted, keys=["loss"], absolute=1e-6)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("case", ["sft", "padding-free"])
def test_sft_stores_each_samples_loss_from_its_fused_head(runs, ranks, case):
    visits = SampleStore.beside(max(runs[ranks][0][case].folder.glob("gradnorm/*.jsonl"))).read()
    assert sorted(visits["index"]) == list(range(24))
    model, found = oracle.Llama(start_weights() | adapters()), visits["index"].tolist()
    for index, (prompt, answer, _) in enumerate(token_rows(8)):
        logits, labels = model.at_targets(*answered(prompt, answer))
        losses = F.cross_entropy(logits.detach(), labels, reduction="none")
        both = [visits[key][found.index(index)] for key in ("loss", "max_loss")]
        assert both == pytest.approx([losses.mean().item(), losses.max().item()], rel=1e-5)


@each_case
def test_logging_changes_no_weight(runs, ranks, method):
    assert_same_weights(runs[ranks][0][method].weights, runs[ranks][0][f"{method} alone"].weights)


@each_case
def test_a_nan_is_skipped_and_still_counted_after_a_resume(runs, ranks, method):
    run = runs[ranks][0][f"{method} skip"]
    assert [step["skipped_steps"] for step in stored(run.folder).metrics] == [0, 1, 1]
    assert {step for step, _ in run.batches} == {2}
    assert all(weight.isfinite().all() for weight in run.weights.values())


def test_grpo_that_learns_is_healthy_although_its_loss_rises(runs):
    run = runs[1][0]["learning"]
    rewards, losses = ([step[key] for step in run.history] for key in ("reward", "loss"))
    assert sum(rewards[-8:]) > 0.7 * sum(rewards[:8])
    assert min(losses) > 0 and max(losses) > 3 * losses[0]
    verdict = verdict_on(History.load(run.folder))
    assert (verdict.name, verdict.evidence.split(" went")[0]) == ("healthy", "The reward")
    assert [step["reward"] for step in stored(run.folder).metrics] == rewards


def test_the_docs_example(runs):
    assert any(key.startswith("l2_norm/grad/") and "lora_B" in key for key in runs[1][0]["docs"][0])
