"""A model is held to the `config.json` beside its weights."""

import json
from pathlib import Path

import pytest
import torch
import torchtune
from omegaconf import OmegaConf
from torchtune import config

from torchtune_gradnorm import SettingError
from torchtune_gradnorm.training.checkpoint.checkpointer import load_weights
from torchtune_gradnorm.training.models.hf_config import HFConfig

from runs import LORA, TIED, attempt, train

NAMES = (
    *("model_type", "num_hidden_layers", "hidden_size", "num_attention_heads"),
    *("num_key_value_heads", "intermediate_size", "vocab_size", "rms_norm_eps"),
    *("rope_theta", "tie_word_embeddings", "hidden_act"),
)
BANDS = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


def values(*row, scaling=None):
    rope = scaling and {"rope_type": "llama3", "factor": scaling} | BANDS
    stated = {name: value for name, value in zip(NAMES, row, strict=True) if value is not None}
    return stated | {"rope_scaling": rope}


TINY = values("llama", 2, 32, 4, 2, 64, 131, 1e-5, 500_000, True, "silu")
# One stock config of each family, with its model's shape and constants.
STOCK = {
    "llama2/7B_lora": values("llama", 32, 4096, 32, 32, 11008, 32000, 1e-5, None, False, "silu"),
    "llama3_1/8B_full": values(
        "llama", 32, 4096, 32, 8, 14336, 128256, 1e-5, 5e5, False, "silu", scaling=8.0
    ),
    "llama3_2/1B_lora": values(
        "llama", 16, 2048, 32, 8, 8192, 128256, 1e-5, 5e5, True, "silu", scaling=32.0
    ),
    "mistral/7B_lora": values("mistral", 32, 4096, 32, 8, 14336, 32000, 1e-5, 1e4, False, "silu"),
    "gemma/2B_full": values("gemma", 18, 2048, 8, 1, 16384, 256000, 1e-6, 1e4, None, "gelu"),
    "gemma2/2B_lora": values(
        "gemma2", 26, 2304, 8, 4, 9216, 256000, 1e-6, 1e4, None, "gelu_pytorch_tanh"
    ),
    "phi3/mini_full": values("phi3", 32, 3072, 32, 32, 8192, 32064, 1e-5, 1e4, False, "silu"),
    "qwen2_5/0.5B_full": values("qwen2", 24, 896, 14, 2, 4864, 151936, 1e-6, 1e6, True, "silu"),
}
WRONG_BASE_IN_STOCK = {
    "phi4/14B_full": values("phi3", 40, 5120, 40, 10, 17920, 100352, 1e-5, 250000, False, "silu"),
    "code_llama2/7B_lora_single_device": values(
        "llama", 32, 4096, 32, 32, 11008, 32016, 1e-5, 1e6, False, "silu"
    ),
}


def hold(section, stated, device="meta"):
    section, lines = OmegaConf.create(section), []
    with torch.device(device):
        model = config.instantiate(section)
        HFConfig(Path("config.json"), stated).hold_to(model, "model", section, lines.append)
    return model, lines


@pytest.mark.parametrize("name", STOCK | WRONG_BASE_IN_STOCK)
def test_stock_configs_pass_with_their_own_models(name):
    cfg = OmegaConf.load(Path(torchtune.__file__).parents[1] / f"recipes/configs/{name}.yaml")
    stated = (STOCK | WRONG_BASE_IN_STOCK)[name]
    HFConfig(Path(), stated).refuse_other_layout(cfg.checkpointer.model_type)
    model, lines = hold(cfg.model, stated)
    assert len(lines) == (name in WRONG_BASE_IN_STOCK)
    assert model.layers[-1].attn.pos_embeddings.base == stated.get("rope_theta", 10_000)


def test_a_builder_with_no_argument_for_the_base_takes_the_folders():
    stated = TINY | {"tie_word_embeddings": False}
    plain = {key: value for key, value in TIED.items() if key != "scale_factor"}
    lora = {key: value for key, value in LORA.items() if key != "scale_factor"}
    ours, [line] = hold(
        lora | {"_component_": "torchtune.models.llama2.lora_llama2"}, stated, "cpu"
    )
    wanted, _ = hold(plain | {"_component_": "torchtune.models.llama3.llama3"}, stated, "cpu")
    assert "Using rope_theta=500000 from config.json, not the 10000" in line
    assert torch.equal(*(model.layers[1].attn.pos_embeddings.cache for model in (ours, wanted)))


def test_a_builder_with_no_argument_for_the_epsilon_takes_the_folders():
    section, stated = {"_component_": "torchtune.models.gemma.gemma_2b"}, STOCK["gemma/2B_full"]
    model, [line] = hold(section, stated | {"rms_norm_eps": 1e-3})
    assert "Using rms_norm_eps=0.001" in line
    assert {module.eps for module in model.modules() if hasattr(module, "eps")} == {1e-3}
    with pytest.raises(SettingError, match="num_hidden_layers=3: use a builder"):
        hold(section, stated | {"num_hidden_layers": 3})


@pytest.mark.parametrize(
    ("change", "ours", "theirs"),
    [
        ({"rope_theta": 1e5}, "rope_base=500000", "rope_theta=100000.0: set model.rope_base=1"),
        ({"rope_parameters": {"rope_theta": 9}}, "rope_base=500000", "rope_theta=9"),
        ({"rms_norm_eps": 1e-6}, "norm_eps=1e-05", "rms_norm_eps=1e-06"),
        ({"num_attention_heads": 8}, "num_heads=4", "num_attention_heads=8"),
        ({"num_key_value_heads": 4}, "num_kv_heads=2", "num_key_value_heads=4"),
        ({"num_hidden_layers": 3}, "num_layers=2", "num_hidden_layers=3"),
        ({"intermediate_size": 9}, "intermediate_dim=64", "intermediate_size=9"),
        ({"hidden_size": 9}, "embed_dim=32", "hidden_size=9"),
        ({"vocab_size": 9}, "vocab_size=131", "vocab_size=9"),
        ({"tie_word_embeddings": False}, "embeddings=True", "embeddings=False"),
        ({"hidden_act": "gelu_new"}, "hidden_act=silu", "hidden_act=gelu"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "scale_factor=1", "factor=8"),
        (
            {"rope_scaling": {"type": "linear", "factor": 4}},
            "scaling=none",
            "linear: use a builder",
        ),
    ],
)
@pytest.mark.parametrize("section", [TIED, LORA])
def test_a_contradiction_is_refused_with_both_values(section, change, ours, theirs):
    with pytest.raises(SettingError, match=f"model has .*{ours}, but config.json has .*{theirs}"):
        hold(section, TINY | change)


def test_scaling_that_the_folder_lacks_is_refused():
    with pytest.raises(SettingError, match=r"scale_factor=32.*set model.scale_factor=1"):
        hold(TIED | {"scale_factor": 32}, TINY)


def checkpointer(folder, model_type="LLAMA3_2"):
    return {
        "_component_": "torchtune.training.FullModelHFCheckpointer",
        "checkpoint_dir": str(folder / "model"),
        "checkpoint_files": ["model.safetensors"],
        "model_type": model_type,
        "output_dir": str(folder / "out"),
    }


def test_a_run_is_held_to_a_folder_that_transformers_wrote(tmp_path):
    transformers = pytest.importorskip("transformers")
    stated = {key: value for key, value in TINY.items() if key != "rope_scaling"}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**stated))
    model.save_pretrained(tmp_path / "model")
    changes = {"checkpointer": checkpointer(tmp_path), "max_steps_per_epoch": 1}
    refused = attempt(tmp_path / "out", overrides=["model.rope_base=10000"], **changes)
    assert "model has rope_base=10000, but" in refused.exit
    assert "config.json has rope_theta=500000" in refused.exit
    assert train(tmp_path / "out", **changes).steps == [1]
    with pytest.raises(SettingError, match=r"model_type=QWEN2, and .* model_type=llama"):
        load_weights(config.instantiate(OmegaConf.create(checkpointer(tmp_path, "QWEN2"))))


@pytest.mark.parametrize(
    ("stated", "words"),
    [
        ({"model_type": "gpt2", "n_head": 2}, "model_type=gpt2.*needs the key 'num_attention"),
        (TINY | {"model_type": "olmo2"}, "model_type=olmo2.*no place for wte.weight"),
    ],
)
def test_a_family_that_torchtune_lacks_is_refused(tmp_path, stated, words):
    from safetensors.torch import save_file

    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text(json.dumps(stated))
    save_file({"wte.weight": torch.zeros(2, 2)}, tmp_path / "model/model.safetensors")
    with pytest.raises(SettingError, match=words):
        load_weights(config.instantiate(OmegaConf.create(checkpointer(tmp_path))))


def test_a_schedule_free_optimizer_is_refused(tmp_path):
    run = attempt(tmp_path, optimizer={"_component_": "test_model_folders.ScheduleFree"})
    assert "schedule-free" in run.exit
    assert run.steps == []


class ScheduleFree(torch.optim.SGD):
    """With the two methods that the `schedulefree` package's optimizers add."""

    def train(self): ...

    def eval(self): ...
