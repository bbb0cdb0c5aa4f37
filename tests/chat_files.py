"""Data files and tiny tokenizers for the tests of reading."""

import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from torchtune_gradnorm.datasets import jsonl_dataset
from torchtune_gradnorm.demo import AsciiTokenizer

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]


def user(text, **fields):
    return {"role": "user", "content": text} | fields


def assistant(text, **fields):
    return {"role": "assistant", "content": text} | fields


def chat(*turns, **fields):
    return {"messages": list(turns)} | fields


def write_lines(folder, *rows, name="rows.jsonl"):
    (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / name


def seen_and_trained(path, **keywords):
    """For each row all of its text and the part that is trained on, with `|` after each turn."""
    dataset = jsonl_dataset(AsciiTokenizer(), data_files=str(path), **keywords)

    def text(ids):
        return AsciiTokenizer().decode([i for i in ids if i != -100]).replace("\n", "|")

    return [(text(row["tokens"]), text(row["labels"])) for row in dataset]


def section(*paths, **keywords):
    component = {"_component_": "torchtune_gradnorm.datasets.jsonl_dataset"}
    return component | {"data_files": list(map(str, paths))} | keywords


def byte_level_bpe(special=SPECIAL):
    """A vocabulary of 300 that takes any text, as SmolLM2's and Qwen2's do."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=special,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(["user\n\nthe assistant answers the system <|im |>"] * 9, trainer)
    return tokenizer
