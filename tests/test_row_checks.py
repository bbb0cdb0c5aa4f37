"""What a run says about its data before the first step."""

import gzip
import itertools
import json
import re
import shlex
from types import SimpleNamespace

import pandas
import pytest
from chat_files import assistant, byte_level_bpe, chat, section, user, write_lines
from omegaconf import OmegaConf
from torchtune.datasets import ConcatDataset, instruct_dataset, preference_dataset

from torchtune_gradnorm import SettingError
from torchtune_gradnorm.datasets import jsonl_dataset
from torchtune_gradnorm.demo import AsciiTokenizer
from torchtune_gradnorm.training.config import components
from torchtune_gradnorm.training.data import row_checks

from runs import TIED, attempt, train

SHORT = {"prompt": "q", "answer": "a"}
LOST = {"prompt": "q" * 40, "answer": "a"}


def said(dataset, tokenizer, model=TIED):
    lines, cfg = [], OmegaConf.create({"model": model})
    world = SimpleNamespace(on_rank_zero=lambda work: work())
    run = SimpleNamespace(cfg=cfg, world=world, say=lines.append)
    run.build = lambda key: components.build(key, cfg[key])
    row_checks.check_rows(run, "dataset", dataset, tokenizer)
    return lines


def said_of_file(path, limit, packed=False, **keywords):
    tokenizer = AsciiTokenizer(limit)
    return said(
        jsonl_dataset(tokenizer, data_files=str(path), packed=packed), tokenizer, **keywords
    )


@pytest.mark.parametrize("packed", [False, True])
def test_each_kind_of_row_is_counted_and_named(tmp_path, packed):
    fits, one_over = ({"prompt": "q", "answer": "a" * length} for length in (28, 29))
    masked = chat(user("q"), assistant("a", weight=0))
    rows = [SHORT, LOST, fits, one_over, masked, SHORT | {"answer": " "}, LOST]
    path = write_lines(tmp_path, *rows)
    assert said_of_file(path, 32, packed) == [
        "dataset: 2 of 7 rows have no targets, because tokenizer.max_seq_len=32 cuts off the "
        f"whole answer: {path}, lines 2, 7.",
        f"dataset: 1 of 7 rows has the end cut off by tokenizer.max_seq_len=32: {path}, line 4.",
        f"dataset: 1 of 7 rows has no targets: {path}, line 5.",
        "dataset: 1 of 7 rows has an empty answer, which teaches the model to say nothing: "
        f"{path}, line 6.",
    ]
    assert said_of_file(write_lines(tmp_path, SHORT, fits), 32, packed) == []


def test_rows_that_share_a_line_are_named_by_number(tmp_path):
    (tmp_path / "rows.json").write_text(json.dumps([SHORT, SHORT, LOST]))
    assert said_of_file(tmp_path / "rows.json", 32)[0].endswith("row 2 (counted from 0).")


def test_when_time_runs_out_the_count_is_an_estimate(tmp_path, monkeypatch):
    clock = itertools.count(step=row_checks.SECONDS / 200)
    monkeypatch.setattr(row_checks, "time", SimpleNamespace(monotonic=clock.__next__))
    path = write_lines(tmp_path, *[SHORT] * 3000, *[LOST] * 750, *[SHORT | {"answer": ""}] * 250)
    count = re.search(r"about (\d+) of 4,000 rows have no targets", said_of_file(path, 32)[0])
    assert int(count[1]) == pytest.approx(750, rel=0.1)


def test_torchtunes_builders_are_checked_too(tmp_path):
    tokenizer, names = AsciiTokenizer(32), {"input": "prompt", "output": "answer"}

    def build(builder, name, *rows, **keywords):
        path = str(write_lines(tmp_path, *rows, name=name))
        keywords |= {"source": "json", "data_files": path, "cache_dir": str(tmp_path)}
        return builder(tokenizer, **keywords)

    single = build(instruct_dataset, "a", SHORT, LOST, SHORT | {"answer": ""}, column_map=names)
    sides = [
        {"chosen": [user(q), assistant("a")], "rejected": [user(q), assistant("b")]}
        for q in ("q" * 40, "q")
    ]
    lines = said(ConcatDataset([single, build(preference_dataset, "b", *sides)]), tokenizer)
    assert [re.findall(r"dataset\[\d]|no targets|empty|row \d", line) for line in lines] == [
        ["dataset[0]", "no targets", "row 1"],
        ["dataset[0]", "empty", "row 2"],
        ["dataset[1]", "no targets", "row 0"],
    ]
    with pytest.raises(SettingError, match=r"row 1 .* cannot be read"):
        said(build(instruct_dataset, "c", SHORT, {"prompt": "q"}, column_map=names), tokenizer)


@pytest.mark.parametrize(
    ("model", "context"), [(TIED, 256), ({"_component_": "torchtune.models.phi3.phi3_mini"}, 4096)]
)
def test_a_row_that_the_model_has_no_positions_for_is_refused(tmp_path, model, context):
    fits, one_over = (SHORT | {"answer": "a" * (context - extra)} for extra in (4, 3))
    assert said_of_file(write_lines(tmp_path, SHORT, fits), None, model=model) == []
    path = write_lines(tmp_path, fits, one_over)
    with pytest.raises(SettingError, match=f"line 2 .* set tokenizer.max_seq_len={context} "):
        said_of_file(path, None, model=model)
    assert len(said_of_file(path, context, model=model)) == 1


def test_a_stream_is_refused():
    node = {"_component_": "torchtune.datasets.alpaca_dataset", "streaming": True}
    with pytest.raises(SettingError, match=r"dataset.streaming=True: .* remove the key"):
        components.refuse_unknown(OmegaConf.create({"dataset": [node]}))
    with pytest.raises(SettingError, match="is a stream"):
        said(iter([]), AsciiTokenizer())


def test_a_run_says_it_once_on_two_ranks(tmp_path):
    path = write_lines(tmp_path, *[SHORT, LOST, LOST, LOST] * 20)
    changes = {"dataset": section(path), "max_steps_per_epoch": 1}
    run = train(tmp_path, ranks=2, overrides=["tokenizer.max_seq_len=32"], **changes)
    assert run.stderr.count("60 of 80 rows have no targets") == 1
    assert f"such as {path}, lines 2, 3, 4, 6," in run.stderr


def test_a_run_with_qwen2s_tokenizer_trains_the_end_token(tmp_path):
    vocabulary, merges = byte_level_bpe([]).model.save(str(tmp_path))
    special = {"<|endoftext|>": 300, "<|im_start|>": 301, "<|im_end|>": 302}
    tokenizer = {"_component_": "torchtune.models.qwen2.Qwen2Tokenizer", "path": vocabulary}
    tokenizer |= {"merges_file": merges, "special_tokens": special}
    changes = {"dataset": section(write_lines(tmp_path, *[SHORT] * 4))}
    changes |= {"model": TIED | {"vocab_size": 303}}
    limited, free = (
        train(tmp_path / str(limit), tokenizer=tokenizer | {"max_seq_len": limit}, **changes)
        for limit in (64, None)
    )
    assert limited.metrics[0]["loss"] == free.metrics[0]["loss"]


TABLE = pandas.DataFrame({"Question": ["None", "Two, too?"] * 2, "answer": ["1.50", "2"] * 2})


@pytest.fixture(scope="module")
def table_as_json(tmp_path_factory):
    """A config with our ChatML tokenizer, and its first loss on `TABLE` as JSON Lines."""
    folder = tmp_path_factory.mktemp("table")
    byte_level_bpe().save(str(folder / "tokenizer.json"))
    tokenizer = {"_component_": "torchtune_gradnorm.tokenizer.ChatMLTokenizer"}
    changes = {"tokenizer": tokenizer | {"path": str(folder / "tokenizer.json")}}
    changes |= {"model": TIED | {"vocab_size": 300}}
    rows = section(write_lines(folder, *TABLE.to_dict("records")))
    return changes, train(folder, dataset=rows, **changes).metrics[0]["loss"]


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("rows.parquet", TABLE.to_parquet),
        ("rows.CSV", lambda path: TABLE.to_csv(path, index=False, sep=";", encoding="utf-8-sig")),
        ("rows.tsv", lambda path: TABLE.to_csv(path, index=False, sep="\t")),
        ("rows.txt", lambda path: path.write_text("[1] the\nthe answers\n" * 2)),
    ],
)
def test_the_overrides_in_the_refusal_of_another_format_work(tmp_path, table_as_json, name, write):
    write(tmp_path / name)
    changes, loss = table_as_json
    changes = changes | {"dataset": section(tmp_path / name)}
    with pytest.raises(SettingError, match="not JSON") as refusal:
        jsonl_dataset(AsciiTokenizer(), data_files=str(tmp_path / name))
    overrides = shlex.split(str(refusal.value).partition("so add: ")[2])
    run = train(tmp_path, overrides=[*overrides, f"dataset.cache_dir={tmp_path}"], **changes)
    assert run.steps == [1]
    assert (run.metrics[0]["loss"] == loss) == (name != "rows.txt")


def test_a_table_that_torchtune_cannot_read_is_refused_in_one_line(tmp_path):
    (tmp_path / "rows.csv").write_text("input,output\na,b\nc,d,e,f\n")
    node = {"_component_": "torchtune.datasets.instruct_dataset", "source": "csv"}
    node |= {"data_files": str(tmp_path / "rows.csv"), "cache_dir": str(tmp_path)}
    with pytest.raises(SettingError, match=r"^dataset: .*line 3"):
        components.build("dataset", OmegaConf.create(node), AsciiTokenizer())


def test_a_compressed_file_is_named_as_one(tmp_path):
    (tmp_path / "rows.jsonl.gz").write_bytes(gzip.compress(b"{}"))
    with pytest.raises(SettingError, match="unpack it"):
        jsonl_dataset(AsciiTokenizer(), data_files=str(tmp_path / "rows.jsonl.gz"))


def test_a_refusal_names_the_validation_sets_own_keys(tmp_path):
    path = write_lines(tmp_path, SHORT | {"label": False}, name="dataset.jsonl")
    run = attempt(tmp_path, dataset_val=section(path))
    assert f"{path}, line 1: `label`" in run.exit
    assert "dataset_val.ignore_fields=[label]" in run.exit
