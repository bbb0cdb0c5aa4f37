import math
from pathlib import Path

import pytest
import torchtune
from omegaconf import OmegaConf
from torchtune._recipe_registry import get_all_recipes
from torchtune.training.quantization import Int8DynActInt4WeightQATQuantizer

from torchtune_gradnorm.cli.tune import RECIPES

import oracle
import parts
from runs import (
    COSINE,
    EVERYTHING,
    LORA,
    TIED,
    UNTIED,
    assert_agree,
    assert_same_weights,
    attempt,
    data,
    in_steps,
    random_start,
    saved_weights,
    start_weights,
    timeless,
    train,
)

PAIRS = {
    "dataset": {"_component_": "parts.preference_dataset", "size": 12},
    "loss": {"_component_": "torchtune.rlhf.loss.DPOLoss"},
}
QUANTIZER = {"_component_": "torchtune.training.quantization.Int8DynActInt4WeightQATQuantizer"}
QUANTIZER |= {"groupsize": 16}
DISTILLATION = {
    "model": LORA,
    "teacher_model": TIED | {"num_layers": 1},
    "teacher_checkpointer": random_start("${teacher_model}", seed=1),
    "kd_loss": {"_component_": "torchtune.modules.loss.ForwardKLWithChunkedOutputLoss"},
    "kd_ratio": 0.3,
}
METHODS = {
    "lora": ("lora_finetune", {"model": LORA}),
    "dora": ("lora_finetune", {"model": LORA | {"use_dora": True}}),
    "distillation": ("knowledge_distillation", DISTILLATION),
    "lora dpo": ("lora_dpo", {"model": LORA} | PAIRS),
    "full dpo": ("full_dpo_distributed", {"ref_checkpointer": random_start()} | PAIRS),
    "qat": ("qat_distributed", {"quantizer": QUANTIZER}),
    "qat lora": ("qat_lora_finetune_distributed", {"model": LORA, "quantizer": QUANTIZER}),
}
STILL = {"_component_": "torch.optim.SGD", "lr": 0.0}


def fake_quantized(is_quantized):
    """torchao's own fake quantizers, since the recipes promise its rounding."""
    from torchao.quantization.qat.fake_quantizer import FakeQuantizerBase

    quantizer = Int8DynActInt4WeightQATQuantizer(groupsize=16)
    inputs = FakeQuantizerBase.from_config(quantizer.get_activation_fake_quantize_config())
    weights = FakeQuantizerBase.from_config(quantizer.get_weight_fake_quantize_config())

    def quantize(name, x, weight):
        if not is_quantized(name):
            return x, weight
        return inputs(x.float()).double(), weights(weight.float()).double()

    return quantize


def oracle_history(method, adapters):
    weights = start_weights() | adapters
    quantize = None
    if "qat" in method:
        quantize = fake_quantized(lambda name: not adapters or f"{name}.lora_a.weight" in adapters)
    samples, objective = parts.samples(12), oracle.supervised
    if "dpo" in method:
        samples, objective = parts.pairs(12), oracle.preference(oracle.Llama(start_weights()))
    elif method == "distillation":
        teacher = oracle.Llama(start_weights(DISTILLATION["teacher_model"], seed=1))
        objective = oracle.distillation(teacher, 0.3)
    model = oracle.Llama(weights, quantize=quantize)
    return oracle.train(model, in_steps(samples, 4), objective, limit=0.05)


@pytest.mark.parametrize("method", METHODS)
def test_agrees_with_the_oracle_on_one_rank_and_on_two(tmp_path, method):
    recipe, changes = METHODS[method]
    adapters = {}
    if "model" in changes:
        train(tmp_path / "start", recipe, optimizer=STILL, max_steps_per_epoch=1, **changes)
        adapters = saved_weights(tmp_path / "start", pattern="adapter_model.pt")
    wanted = oracle_history(method, adapters)
    wanted[0].pop("rewards/accuracies", None)  # A tie, which rounding decides.

    common = (
        {"clip_grad_norm": 0.05, "batch_size": 2, "log_noise_scale": True} | EVERYTHING | changes
    )
    one = train(tmp_path / "one", recipe, gradient_accumulation_steps=2, **common).metrics
    two = train(tmp_path / "two", recipe, ranks=2, **common).metrics
    assert one[0]["clip_factor"] < 1
    if "qat" in method:  # After an update, a weight's last bit can flip a quantizer's rounding.
        assert_agree(two[:1], one[:1], keys=wanted[0])
    else:
        assert_agree(two, one, rel=1e-4, absolute=1e-6, keys=[k for k in wanted[0] if "/" not in k])
    for metrics in (one, two):
        if "qat" in method:  # An activation at a rounding boundary falls to either side.
            assert_agree(metrics[:1], wanted[:1], rel=2e-3, keys=["loss", "grad_norm"])
            assert_agree(metrics, wanted, rel=2e-2, keys=["loss", "grad_norm"])  # It compounds.
        else:
            assert_agree(metrics, wanted, rel=2e-4, absolute=2e-6)
            assert_agree(metrics, wanted, keys=["loss", "grad_norm"])
        if "dpo" in method:
            assert metrics[0]["loss"] == pytest.approx(math.log(2))


@pytest.mark.parametrize("method", ["qat", "qat lora"])
def test_qat_on_equal_weights_is_the_same_on_one_rank_and_on_two(tmp_path, method):
    recipe, changes = METHODS[method]
    common = {"optimizer": STILL, "batch_size": 2, "log_layer_norms": True} | changes
    one = train(tmp_path / "one", recipe, gradient_accumulation_steps=2, **common).metrics
    assert_agree(train(tmp_path / "two", recipe, ranks=2, **common).metrics, one)


@pytest.mark.parametrize(
    ("method", "ranks"), [*((m, 2) for m in METHODS), ("lora", 0), ("dora", 0)]
)
def test_resumes_to_the_same_values(tmp_path, method, ranks):
    recipe, changes = METHODS[method]
    changes = changes | {"epochs": 2, "batch_size": 2, "shuffle": True, "lr_scheduler": COSINE}
    if "model" in changes:
        changes["model"] = changes["model"] | {"lora_dropout": 0.1}
    whole = train(tmp_path, recipe, ranks, fake_quant_after_n_steps=2, **changes)
    weights = saved_weights(tmp_path, 1)
    resumed = train(
        tmp_path, recipe, ranks, fake_quant_after_n_steps=2, resume_from_checkpoint=True, **changes
    )
    assert "Resuming after 1 of 2" in resumed.stderr
    assert timeless(resumed.metrics) == timeless(whole.metrics)
    assert_same_weights(saved_weights(tmp_path, 1), weights)


@pytest.mark.parametrize("ranks", [0, 2])
def test_merged_weights_and_adapter_only_saves(tmp_path, ranks):
    train(tmp_path / "all", "lora_finetune", ranks, model=LORA)
    train(tmp_path / "few", "lora_finetune", ranks, model=LORA, save_adapter_weights_only=True)
    adapters = saved_weights(tmp_path / "all", pattern="adapter_model.pt")
    merged = start_weights()
    for name in (name.removesuffix(".lora_a.weight") for name in adapters if "lora_a" in name):
        a, b = (adapters[f"{name}.lora_{side}.weight"] for side in "ab")
        assert b.any()
        merged[f"{name}.weight"] += 2 * b @ a
    assert_same_weights(saved_weights(tmp_path / "all"), merged, 1e-7)
    assert_same_weights(saved_weights(tmp_path / "few", pattern="[am]*"), adapters)


def test_qlora_trains_on_the_nf4_base(tmp_path):
    from torchao.dtypes import to_nf4

    wide = LORA | {"embed_dim": 256, "intermediate_dim": 256, "num_kv_heads": 4, "num_layers": 1}
    common = {"model": wide | {"quantize_base": True}, "max_steps_per_epoch": 2}
    train(tmp_path / "start", "lora_finetune", optimizer=STILL, **common)
    weights = {
        name: to_nf4(weight).get_original_weight() if "attn" in name or "mlp.w" in name else weight
        for name, weight in start_weights(wide).items()
    }
    weights |= saved_weights(tmp_path / "start", pattern="adapter_model.pt")
    wanted = oracle.train(oracle.Llama(weights, kv_heads=4), in_steps(parts.samples(8), 4))
    for ranks in (0, 2):
        run = train(tmp_path / str(ranks), "lora_finetune", ranks, batch_size=4 - ranks, **common)
        assert_agree(run.metrics, wanted, keys=["loss", "grad_norm"])


def test_distillation_with_no_teacher_share_is_lora(tmp_path):
    taught = train(tmp_path / "kd", "knowledge_distillation", **DISTILLATION | {"kd_ratio": 0})
    assert_agree(taught.metrics, train(tmp_path / "lora", "lora_finetune", model=LORA).metrics)


def test_distillation_with_a_rank_that_has_no_targets(tmp_path):
    common = DISTILLATION | {"dataset": data(4, masked=[2, 3])}
    run = train(tmp_path / "two", "knowledge_distillation", 2, batch_size=2, **common)
    assert_agree(run.metrics, train(tmp_path / "one", "knowledge_distillation", **common).metrics)


def test_distillation_from_a_teacher_whose_output_layer_is_sharded(tmp_path):
    common = DISTILLATION | {"teacher_model": UNTIED | {"vocab_size": 131}, "batch_size": 2}
    run = train(
        tmp_path / "a", "knowledge_distillation", 2, custom_sharded_layers=["output"], **common
    )
    assert_agree(run.metrics, train(tmp_path / "b", "knowledge_distillation", 2, **common).metrics)


@pytest.mark.parametrize("method", ["qat", "qat lora"])
def test_fake_quantization_starts_at_its_step(tmp_path, method):
    recipe, changes = METHODS[method]
    delayed = train(tmp_path / "qat", recipe, fake_quant_after_n_steps=2, **changes).metrics
    plain_recipe = "lora_finetune" if "model" in changes else "full_finetune"
    plain = train(tmp_path / "plain", plain_recipe, **changes).metrics
    assert_agree(delayed[:2], plain[:2])
    assert delayed[2]["grad_norm"] != pytest.approx(plain[2]["grad_norm"], rel=1e-4)


def test_a_lora_recipe_needs_a_lora_model(tmp_path):
    assert "no adapters" in attempt(tmp_path, "lora_finetune").exit


@pytest.mark.parametrize("ranks", [0, 3])
def test_validation_counts_each_sample_once_and_changes_no_training(tmp_path, ranks):
    common = {"ranks": ranks, "model": TIED | {"attn_dropout": 0.2}, "log_noise_scale": True}
    common |= {
        "dataset": data(36),
        "batch_size": 3 if ranks else 9,
        "fsdp_reshard_after_forward": False,
    }
    validation = {"dataset_val": data(7, seed=5), "batch_size_val": 2, "run_val_every_n_steps": 2}
    run, plain = train(tmp_path / "a", **common, **validation), train(tmp_path / "b", **common)
    assert ["val_loss" in metrics for metrics in run.metrics] == [False, True, False, True]
    wanted = oracle.means(oracle.Llama(saved_weights(tmp_path / "a")), parts.samples(7, seed=5))
    assert run.metrics[-1]["val_loss"] == pytest.approx(wanted["loss"].item(), rel=1e-6)
    assert_agree(run.metrics, plain.metrics, rel=0, absolute=0)
    assert_same_weights(saved_weights(tmp_path / "a"), saved_weights(tmp_path / "b"))


@pytest.mark.parametrize("name", [name for name in RECIPES if "ppo" not in name])
def test_a_stock_config_trains_with_only_model_data_and_device_swapped(tmp_path, name):
    [stock] = [recipe.configs[0] for recipe in get_all_recipes() if recipe.name == name]
    cfg = OmegaConf.load(Path(torchtune.__file__).parents[1] / "recipes/configs" / stock.file_path)
    ranks, model = 2 * name.endswith("distributed"), LORA if "lora_rank" in cfg.model else TIED
    if "quantizer" in cfg:
        model = model | {"embed_dim": 256, "intermediate_dim": 256, "num_layers": 1}
    size = cfg.batch_size * cfg.gradient_accumulation_steps * max(ranks, 1)
    swaps = {"model": model, "checkpointer": random_start(), "ref_checkpointer": random_start()}
    swaps |= {key: DISTILLATION[key] for key in ("teacher_model", "teacher_checkpointer")}
    swaps |= {"tokenizer": {"_component_": "torchtune_gradnorm.demo.AsciiTokenizer"}}
    swaps |= {"dataset": PAIRS["dataset"] | {"size": size} if "dpo" in name else data(size)}
    swaps |= {"device": "cpu", "enable_activation_offloading": False, "output_dir": str(tmp_path)}
    if "bitsandbytes" in cfg.optimizer._component_:
        swaps["optimizer"] = {"_component_": "torch.optim.AdamW"}
    for key in filter(cfg.__contains__, swaps):
        cfg[key] = swaps[key]
    OmegaConf.save(cfg, tmp_path / "stock.yaml")

    run = train(tmp_path, name, ranks, ["log_layer_norms=True"], config=tmp_path / "stock.yaml")
    assert run.metrics[-1]["l2_norm/grad/global"] == run.metrics[-1]["grad_norm"] > 0
    assert all(w.isfinite().all() for w in saved_weights(tmp_path, cfg.epochs - 1).values())


def test_a_tiny_vision_model_trains(tmp_path):
    common = {
        "model": {"_component_": "parts.vision_model"},
        "checkpointer": {"_component_": "parts.vision_checkpointer"},
        "dataset": {"_component_": "parts.vision_dataset", "size": 4},
        "collate_fn": "torchtune.data.padded_collate_tiled_images_and_mask",
        "custom_sharded_layers": ["decoder.tok_embeddings"],
        "enable_activation_checkpointing": True,
        "log_layer_norms": True,
        "grad_stats_by": "block",
        "batch_size": 2,
        "epochs": 3,
    }
    one = train(tmp_path / "one", gradient_accumulation_steps=2, **common).metrics
    assert one[-1]["loss"] < one[0]["loss"]
    assert one[0]["l2_norm/grad/encoder.clip.layers.0"] > 0
    assert_agree(train(tmp_path / "two", ranks=2, **common).metrics, one, rel=1e-4)
