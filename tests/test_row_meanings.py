"""The reader trains on what a row means, or refuses it."""

import json
import random
import tracemalloc

import pytest
import torch
from chat_files import assistant, chat, seen_and_trained, user, write_lines
from hypothesis import given
from hypothesis import strategies as st
from torchtune.datasets import PackedDataset

from torchtune_gradnorm import SettingError
from torchtune_gradnorm.datasets import jsonl_dataset, storage
from torchtune_gradnorm.demo import AsciiTokenizer

PLAIN = {"prompt": "q", "completion": "a"}
SYSTEM = {"role": "system", "content": "s"}
CALL = [{"type": "function", "function": {"name": "ring", "arguments": "{}"}}]


def share_gpt(*pairs):
    return {"conversations": [{"from": role, "value": text} for role, text in pairs]}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


@pytest.mark.parametrize(
    ("key", "off", "on"),
    [
        ("weight", 0, 1),
        ("Weight", 0.0, 1.0),
        ("weight", "0", None),
        ("weight", False, float("nan")),
        ("train", False, True),
        ("training", "False", "TRUE"),
        ("trainable", "no", "yes"),
        ("loss", False, True),
        ("loss_mask", 0, 1),
        ("step_loss_mask", 0, 1),
        ("masked", True, False),
        ("mask", True, False),
    ],
)
def test_a_masked_turn_is_seen_and_not_trained_on(tmp_path, key, off, on):
    row = chat(user("q"), assistant("no", **{key: off}), user("r"), assistant("yes", **{key: on}))
    assert seen_and_trained(write_lines(tmp_path, row)) == [("q|no|r|yes|", "yes|")]


@pytest.mark.parametrize(
    ("row", "seen", "trained"),
    [
        (PLAIN | {"history": [["h", "i"], ["j", "k"]], "system": "s"}, "s|h|i|j|k|q|a|", "a|"),
        (PLAIN | {"history": [user("h"), assistant("i")]}, "h|i|q|a|", "a|"),
        (chat(SYSTEM, user("q"), assistant("a"), history=[["h", "i"]]), "s|h|i|q|a|", "a|"),
        (chat(user("q"), assistant("a"), system="s"), "s|q|a|", "a|"),
        (chat(SYSTEM, user("q"), assistant("a"), system="s"), "s|q|a|", "a|"),
        (chat(user("q"), assistant("a"), system=""), "q|a|", "a|"),
        (PLAIN | {"system_prompt": "s"}, "s|q|a|", "a|"),
        (share_gpt(("system", "s"), ("Human", "q"), ("gpt", "a")), "s|q|a|", "a|"),
        (chat(user(parts("q", "r")), assistant(parts("a"))), "qr|a|", "a|"),
        (chat(user("q", masked=False), assistant("a")), "q|a|", "q|a|"),
        (
            {"prompt": [user("h"), assistant("i"), user("q")], "completion": [assistant("a")]},
            "h|i|q|a|",
            "a|",
        ),
        (PLAIN | {"label": True, "weight": 1.0, "id": 7, "meta": {"images": [1]}}, "q|a|", "a|"),
        (PLAIN | {"label": "geometry", "history": [], "tools": "[]", "images": []}, "q|a|", "a|"),
        (chat(user("q"), assistant("a", tool_calls=None, reasoning="", eot=True)), "q|a|", "a|"),
    ],
)
@pytest.mark.parametrize("as_array", [False, True])
def test_forms_that_are_read(tmp_path, row, seen, trained, as_array):
    path = write_lines(tmp_path, row, row)
    if as_array:
        path.write_text(json.dumps([row, row], indent=1))
    assert seen_and_trained(path) == [(seen, trained)] * 2


@pytest.mark.parametrize(
    ("row", "words"),
    [
        *[(PLAIN | {"label": bad}, "`label`") for bad in (False, 0, "False", "Bad", -1)],
        (chat(user("q"), assistant("a"), kto_tag=False), "`kto_tag`"),
        (PLAIN | {"weight": 0.5}, "`weight`"),
        (PLAIN | {"rejected": "b"}, "`rejected`"),
        (PLAIN | {"tools": CALL}, "`tools`"),
        (chat(user("q"), assistant("", tool_calls=CALL)), "`tool_calls`"),
        (chat(user("q"), assistant(None, function_call=CALL[0])), "`function_call`"),
        (share_gpt(("human", "q"), ("function_call", "{}")), "`role` is function_call"),
        (chat(user("<image>q"), assistant("a"), images=["a.png"]), "`images`"),
        (chat(user([{"type": "image_url"}]), assistant("a")), "type image_url"),
        (chat(user("q"), assistant("a", reasoning_content="r")), "`reasoning_content`"),
        (chat(user("q"), assistant("a", weight=0.5)), "`weight` is neither"),
        (chat(user("q"), assistant("a", mask=1)), "`mask` could mean either"),
        (chat(user("q"), assistant("a", weight=1, train=False)), "disagree"),
        (chat(user("q"), assistant("a", train_detail=[{}])), "`train_detail`"),
        (chat(user("q"), assistant([{"text": "a", "train": False}])), "part of a turn"),
        (chat(user("q"), assistant("a", eot=False)), "`eot`"),
        (chat(SYSTEM, user("q"), assistant("a"), system="t"), "`system` differs"),
        (chat(user("q"), assistant("a"), context="c"), "`context`"),
        (chat(user("q"), assistant("a"), user("r"), response="b"), "`response`"),
        (chat(user("q"), user("r"), assistant("a")), "consecutive"),
        (chat(), "at least"),
        (PLAIN | {"context": ["c"]}, "`context` needs text"),
        (PLAIN | {"history": ["h", "i"]}, "`history`"),
        (PLAIN | {"Completion": "b"}, "`completion` is given twice"),
        ({"prompt": "q", "completion": "A cat \ud83d"}, "ud83d, which is half"),
    ],
)
def test_forms_that_are_refused_by_line_and_field(tmp_path, row, words):
    with pytest.raises(SettingError, match=f"rows.jsonl, line 2: .*{words}") as refusal:
        seen_and_trained(write_lines(tmp_path, PLAIN, row))
    assert "\n" not in str(refusal.value)


def test_a_field_can_be_passed_over_or_named(tmp_path):
    path = write_lines(tmp_path, chat(user("q"), assistant("a", reasoning="r"), label=0))
    assert seen_and_trained(path, ignore_fields=["Label", "reasoning"]) == [("q|a|", "a|")]
    path = write_lines(tmp_path, {"text": "q", "label": 0})
    assert seen_and_trained(path, column_map={"input": "text", "output": "label"})[0][1] == "0|"
    path = write_lines(tmp_path, {"dialog": [user("q"), assistant("a")]})
    assert seen_and_trained(path, column_map={"messages": "dialog"}) == [("q|a|", "a|")]
    with pytest.raises(SettingError, match="give input and output"):
        seen_and_trained(path, column_map={"prompt": "dialog"})


KEYS = st.sampled_from(
    [
        *(
            "messages",
            "conversations",
            "role",
            "content",
            "from",
            "value",
            "prompt",
            "answer",
            "instruction",
        ),
        *(
            "input",
            "history",
            "system",
            "context",
            "weight",
            "mask",
            "label",
            "type",
            "text",
            "tools",
        ),
    ]
)
ANYTHING = st.recursive(
    st.sampled_from([None, True, 0, "", "user", "gpt", "text", "\udc00"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)
FIELDS = st.dictionaries(KEYS, ANYTHING, max_size=2)


@given(row=FIELDS, turn=FIELDS, is_chat=st.booleans())
def test_any_row_trains_or_is_refused_at_start_up(tmp_path, row, turn, is_chat):
    path = write_lines(
        tmp_path, (chat(user("q"), assistant("a") | turn) if is_chat else PLAIN) | row
    )
    try:
        dataset = jsonl_dataset(AsciiTokenizer(), data_files=str(path))
    except SettingError as error:
        assert "line 1" in str(error)
    else:
        assert len(dataset[0]["tokens"]) == len(dataset[0]["labels"]) > 2


def test_places_are_each_files_lines(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.jsonl").write_text(f"\n{json.dumps(PLAIN)}\n\n{json.dumps(PLAIN)}")
    (tmp_path / "b.json").write_text(json.dumps([PLAIN] * 2, indent=1))
    packs = jsonl_dataset(AsciiTokenizer(64), data_files=["a.jsonl", "b.json"], packed=True)
    assert [(path, lines.tolist()) for path, lines in packs.ds.places()] == [
        (str(tmp_path / "a.jsonl"), [2, 4]),
        (str(tmp_path / "b.json"), [2, 6]),
    ]


def test_an_empty_file_is_named(tmp_path):
    with pytest.raises(SettingError, match=r"rows\.jsonl has no rows"):
        seen_and_trained(write_lines(tmp_path))


def test_the_digest_is_the_one_in_checkpoints_and_follows_masks(tmp_path):
    def digest(*rows):
        path = write_lines(tmp_path, *rows)
        return jsonl_dataset(AsciiTokenizer(), data_files=str(path)).content_digest()

    assert digest(PLAIN | {"system": "é"}, chat(user("q"), assistant("a", weight=1))) == 1021682190
    assert digest(chat(user("q"), assistant("a", weight=0))) != digest(PLAIN)


@given(lengths=st.lists(st.integers(0, 40), min_size=1, max_size=20), limit=st.integers(8, 50))
def test_rows_and_packs_are_torchtunes(tmp_path, monkeypatch, lengths, limit):
    monkeypatch.setattr(storage, "_BLOCK_BYTES", 100)
    answers = [chr(65 + at) * length for at, length in enumerate(lengths)]
    path = write_lines(tmp_path, *({"prompt": "q", "answer": answer} for answer in answers))
    assert [trained for _, trained in seen_and_trained(path)] == [f"{a}|" for a in answers]
    ours = jsonl_dataset(AsciiTokenizer(limit), data_files=str(path), packed=True)
    path.unlink()  # A run in progress does not depend on its file.
    torch.testing.assert_close(list(ours), PackedDataset(ours.ds, max_seq_len=limit).packs)


@pytest.mark.parametrize("packed", [False, True])
def test_rows_take_less_memory_than_their_file(tmp_path, packed):
    rng = random.Random(0)
    rows = ({"prompt": f"{n}?", "answer": rng.randbytes(100).hex()} for n in range(800))
    path = write_lines(tmp_path, *rows)
    jsonl_dataset(
        AsciiTokenizer(64), data_files=str(write_lines(tmp_path, PLAIN, name="1")), packed=packed
    )
    tracemalloc.start()
    dataset = jsonl_dataset(AsciiTokenizer(512), data_files=str(path), packed=packed)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert len(dataset) > 300
    assert held < path.stat().st_size
