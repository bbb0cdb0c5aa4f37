import json

import pytest
import torch

from torchtune_gradnorm import SettingError
from torchtune_gradnorm.datasets import jsonl_dataset
from torchtune_gradnorm.demo import AsciiTokenizer
from torchtune_gradnorm.tokenizer import ChatMLTokenizer

from runs import train

CLEAN = '{"question": "One?", "answer": "1.50"}\n{"question": "Two?", "answer": "2"}\n'
SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
ROWS = [
    {"question": "def f(x):\n\n\treturn  x**2 # é漢🙂", "answer": "\n\n  12345 + 6 = 12351\r\n"},
    {"question": " What is 2 + 2? ", "answer": "It's 4.\u2028Done."},
]


def texts(tmp_path, content, **keywords):
    (tmp_path / "data.jsonl").write_bytes(content.encode() if isinstance(content, str) else content)
    dataset = jsonl_dataset(AsciiTokenizer(), data_files=str(tmp_path / "data.jsonl"), **keywords)
    return [AsciiTokenizer().decode(dataset[i]["tokens"]) for i in range(len(dataset))]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n\r\n  "),
        CLEAN.replace("\n", "\r").strip(),
        CLEAN.replace("question", "Question").replace("answer", "ANSWER"),
        CLEAN.replace("question", "prompt").replace("answer", "completion"),
        CLEAN.replace('"question"', '"input": "", "instruction"').replace("answer", "output"),
        CLEAN.replace('"1.50"', "1.50").replace('"2"', "2"),
    ],
)
def test_files_as_people_save_them(tmp_path, content):
    assert texts(tmp_path, content) == ["One?\n1.50\n", "Two?\n2\n"]


def test_conversations_and_named_columns(tmp_path):
    messages = [{"role": "User", "content": "a"}, {"role": "assistant", "content": "b"}]
    assert texts(tmp_path, json.dumps({"messages": messages})) == ["a\nb\n"]
    dolly = '{"instruction": "a", "context": "%s", "response": "b"}\n'
    assert texts(tmp_path, dolly % "c" + dolly % "") == ["a\n\nc\nb\n", "a\nb\n"]
    assert texts(tmp_path, '{"Q": "a", "A": "b"}', column_map={"input": "Q", "output": "A"}) == [
        "a\nb\n"
    ]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (b'{"question": "a"', "not JSON"),
        (b'["a", "b"]', "object"),
        (b'{"q": "a", "answer": "b"}', "column_map.input"),
        (b'{"question": "a", "answer": "b", "output": "c"}', "column_map.output"),
        (b'{"question": "a", "answer": ["b"]}', "needs text"),
        (b'{"question": "\xe9", "answer": "b"}', "UTF-8"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, words):
    with pytest.raises(SettingError, match=f"line 3.*{words}"):
        texts(tmp_path, CLEAN.encode() + line)


@pytest.fixture(scope="module")
def smollm2():
    pytest.importorskip("transformers")
    from huggingface_hub import snapshot_download

    name, files = "HuggingFaceTB/SmolLM2-135M-Instruct", ["*.json", "model.safetensors"]
    return snapshot_download(name, allow_patterns=files, ignore_patterns=["*/*"])


def chat(row):
    return [
        {"role": "user", "content": row["question"]},
        {"role": "assistant", "content": row["answer"]},
    ]


def write_rows(folder):
    lines = (json.dumps(row, ensure_ascii=False) for row in ROWS)
    (folder / "rows.jsonl").write_text("\n".join(lines), encoding="utf-8")
    return str(folder / "rows.jsonl")


@pytest.mark.download
def test_token_ids_are_the_models_own(tmp_path, smollm2):
    # AutoTokenizer rebuilds the tokenizer without its rule for digits.
    from transformers import PreTrainedTokenizerFast

    theirs, ours = (
        PreTrainedTokenizerFast.from_pretrained(smollm2),
        ChatMLTokenizer(f"{smollm2}/tokenizer.json", SYSTEM),
    )
    dataset = jsonl_dataset(ours, data_files=write_rows(tmp_path))
    for index, row in enumerate(ROWS):
        assert dataset[index]["tokens"] == theirs.apply_chat_template(chat(row))["input_ids"]
        trained = theirs.decode([label for label in dataset[index]["labels"] if label != -100])
        assert trained.lstrip() == row["answer"].lstrip() + "<|im_end|>"


@pytest.mark.download
@pytest.mark.parametrize("recipe", ["full_finetune", "lora_finetune"])
def test_smollm2_agrees_with_transformers_before_and_after_training(tmp_path, smollm2, recipe):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    import oracle

    file = write_rows(tmp_path)
    dataset = jsonl_dataset(ChatMLTokenizer(f"{smollm2}/tokenizer.json", SYSTEM), data_files=file)

    def loss(model):
        rows = [{k: torch.tensor([dataset[i][k]]) for k in ("tokens", "labels")} for i in range(2)]
        counts = [(row["labels"] != -100).sum() for row in rows]
        means = [model(row["tokens"], labels=row["labels"]).loss for row in rows]
        return sum(mean * count for mean, count in zip(means, counts, strict=True)) / sum(counts)

    overrides = [f"output_dir={tmp_path}", f"model_dir={smollm2}", f"dataset.data_files={file}"]
    overrides += ["batch_size=2", "dataset_val=${dataset}", "device=cpu"]
    if recipe == "lora_finetune":
        overrides += ["model=torchtune.models.llama3_2.lora_llama3_2", "optimizer.lr=1e-3"]
        overrides += ["model.lora_attn_modules=[q_proj,v_proj]", "model.apply_lora_to_mlp=True"]
        overrides += ["model.lora_rank=4", "model.lora_alpha=8"]
    [step] = train(tmp_path, recipe, config="gradnorm/smollm2_135m", overrides=overrides).metrics

    model = AutoModelForCausalLM.from_pretrained(smollm2, dtype=torch.float32)
    model.model.embed_tokens.padding_idx = None  # It is the end marker too, which we train.
    (before := loss(model)).backward()
    assert step["loss"] == pytest.approx(before.item(), rel=1e-5)
    if recipe == "lora_finetune":
        model = PeftModel.from_pretrained(model, tmp_path / "epoch_0")
    else:
        assert step["grad_norm"] == pytest.approx(
            oracle.norm(*(p.grad for p in model.parameters())), rel=1e-4
        )
        model = AutoModelForCausalLM.from_pretrained(tmp_path / "epoch_0", dtype=torch.float32)
    assert step["val_loss"] < step["loss"]
    assert step["val_loss"] == pytest.approx(loss(model).item(), rel=1e-4)
