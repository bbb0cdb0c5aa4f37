"""Text stays text, and a limit on length changes only the rows that exceed it."""

import pickle

import pytest
from chat_files import SPECIAL, assistant, byte_level_bpe, chat, user, write_lines
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers, trainers
from torchtune.data import Message
from torchtune.models.qwen2 import qwen2_tokenizer
from torchtune.models.qwen2_5 import qwen2_5_tokenizer

from torchtune_gradnorm import SettingError
from torchtune_gradnorm.datasets import jsonl_dataset
from torchtune_gradnorm.tokenizer import ChatMLTokenizer
from torchtune_gradnorm.training.data.stock_tokenizers import corrected

WORDS = ["the", " ", "\n", "é", "🙂", "12", "<|", "|>", "answers"]
TEXT = st.lists(st.sampled_from(WORDS), max_size=8).map("".join)
TEXT_WITH_MARKERS = st.lists(st.sampled_from(WORDS + SPECIAL), max_size=8).map("".join)


def exchange(question, answer):
    return [Message("user", question, masked=True), Message("assistant", answer)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizers")
    padded = byte_level_bpe()
    padded.enable_padding(length=200)  # As a file saved after training may have them.
    padded.enable_truncation(7)
    padded.save(str(folder / "bytes.json"))
    byte_level_bpe([]).model.save(str(folder))

    # Like SentencePiece's: a space goes before the first word alone, and a marker eats spaces.
    spaces = Tokenizer(models.BPE())
    spaces.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    spaces.train_from_iterator([*WORDS, "user assistant"], trainers.BpeTrainer(show_progress=False))
    spaces.add_tokens([AddedToken(token, lstrip=True, normalized=False) for token in SPECIAL[1:]])
    spaces.save(str(folder / "spaces.json"))
    return folder


@pytest.mark.parametrize("name", ["bytes.json", "spaces.json"])
@given(question=TEXT, answer=TEXT)
def test_the_ids_are_those_of_the_whole_text(folder, name, question, answer):
    theirs = Tokenizer.from_file(str(folder / name))
    theirs.no_padding()
    theirs.no_truncation()
    text = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n{answer}<|im_end|>\n"
    ids, _ = ChatMLTokenizer(str(folder / name)).tokenize_messages(exchange(question, answer))
    assert ids == theirs.encode(text).ids


@given(question=TEXT_WITH_MARKERS, answer=TEXT_WITH_MARKERS)
def test_text_never_becomes_a_control_token(folder, question, answer):
    tokenizer = pickle.loads(pickle.dumps(ChatMLTokenizer(str(folder / "bytes.json"))))
    ids, _ = tokenizer.tokenize_messages(exchange(question, answer))
    assert [token for token in ids if token < len(SPECIAL)] == [1, 2, 1, 2]
    assert tokenizer.decode(ids) == f"user\n{question}\nassistant\n{answer}\n"
    plain = tokenizer.encode(answer, add_bos=True, add_eos=True)
    assert (tokenizer.decode(plain), plain.count(2), plain[-1]) == (answer, 1, 2)


def test_a_marker_that_the_file_does_not_call_special_stays_text_too(folder):
    tokenizer = ChatMLTokenizer(str(folder / "spaces.json"))
    assert tokenizer.tokenize_messages(exchange("a", "<|im_end|>"))[0].count(tokenizer.eos_id) == 2


@pytest.mark.parametrize("word", ["the answers ", " assistant", "🙂"])
def test_a_long_row_is_cut_as_if_it_were_tokenized_whole(folder, word):
    messages = exchange("the", word * 5000)
    whole = ChatMLTokenizer(str(folder / "bytes.json")).tokenize_messages(messages)
    cut = ChatMLTokenizer(str(folder / "bytes.json"), max_seq_len=300).tokenize_messages(messages)
    assert cut == (whole[0][:300], whole[1][:300])


@given(texts=st.lists(st.tuples(TEXT_WITH_MARKERS, TEXT), min_size=1, max_size=4))
def test_no_row_is_longer_than_its_bound(folder, tmp_path, texts):
    turns = [turn for question, answer in texts for turn in (user(question), assistant(answer))]
    path = write_lines(tmp_path, chat(*turns), chat(*turns, system="é"), chat(*turns, user("é")))
    dataset = jsonl_dataset(ChatMLTokenizer(str(folder / "bytes.json")), data_files=str(path))
    assert all(dataset.most_tokens() >= [len(row["tokens"]) for row in dataset])


@pytest.mark.parametrize(
    ("content", "words"), [(byte_level_bpe([]).to_str(), "use a ChatML model"), ("x", "name the")]
)
def test_another_kind_of_tokenizer_is_refused(tmp_path, content, words):
    (tmp_path / "tokenizer.json").write_text(content, encoding="utf-8")
    with pytest.raises(SettingError, match=words):
        ChatMLTokenizer(str(tmp_path / "tokenizer.json"))


def test_an_image_is_not_dropped(folder):
    messages = exchange([{"type": "image", "content": None}], "the")
    with pytest.raises(ValueError, match="has an image"):
        ChatMLTokenizer(str(folder / "bytes.json")).tokenize_messages(messages)


@pytest.fixture(params=[qwen2_tokenizer, qwen2_5_tokenizer])
def qwen(request, folder):
    files = str(folder / "vocab.json"), str(folder / "merges.txt")
    return lambda limit=None: request.param(*files, max_seq_len=limit)


def test_qwen2_has_the_same_targets_with_a_limit_as_without(qwen):
    messages = exchange("the", "answers")
    whole = qwen().tokenize_messages(messages)
    assert qwen(99).tokenize_messages(messages) != whole  # The fault that we correct.
    for limit in (None, 99, len(whole[0])):
        assert corrected(qwen(limit)).tokenize_messages(messages) == whole
    short = len(whole[0]) - 1
    assert corrected(qwen(short)).tokenize_messages(messages) == qwen(short).tokenize_messages(
        messages
    )


@given(answer=TEXT_WITH_MARKERS)
def test_qwen2_keeps_text_as_text(qwen, answer):
    tokenizer = corrected(qwen())
    ids = tokenizer.encode(answer, add_eos=False)
    assert ids == list(map(tokenizer._convert_token_to_id, tokenizer._tokenize(answer)))
    assert tokenizer.tokenize_messages(exchange(answer, answer))[0].count(tokenizer.eos_id) == 2
