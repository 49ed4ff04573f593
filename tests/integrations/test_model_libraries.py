"""Depth in transformers', peft's and segmentation_models_pytorch's models."""

import copy
import re

import peft
import pytest
import segmentation_models_pytorch as smp
import torch
import transformers
from torch.nn.utils import prune

import hydra_optim
from hydra_optim import ConfigError
from hydra_optim.errors import ConfigWarning
from tests.grouping.test_depth import assert_blocks, swin_summary
from tests.helpers import config, give_gradients, levels, meta, tensors, vit_tiny
from tests.structure import zoo
from tests.structure.models import in_zoo_but
from tests.structure.test_first_pass import build
from tests.structure.test_twin import IDS, IMAGES, PIXELS, TEXT


def make(name, **keys):
    cls = getattr(transformers, name)
    return meta(lambda: cls(cls.config_class(**keys)))


FLAT, STAGED = r".*\.(layers?|h)\.\d+", r".*\.(layers|stages)\.\d\.(blocks|layers)\.\d+"


@pytest.mark.parametrize(
    ("name", "pattern", "stem", "head", "count"),
    in_zoo_but(
        ["BertForMaskedLM", "GPT2LMHeadModel", "SwinForImageClassification"],
        [
            ("ViTForImageClassification", FLAT, "vit.embeddings", "vit.layernorm|classifier", 12),
            ("Dinov2ForImageClassification", FLAT, "dinov2.embeddings", "dinov2.layernorm|classifier", 12),
            ("BertForMaskedLM", FLAT, "bert.embeddings", "cls", 12),
            ("DistilBertForSequenceClassification", FLAT, "distilbert.embeddings", "(pre_)?classifier", 6),
            ("MobileBertForMaskedLM", FLAT, "mobilebert.embeddings", "cls", 24),
            ("GPT2LMHeadModel", FLAT, "transformer.w[tp]e", "transformer.ln_f", 12),
            ("OPTForCausalLM", FLAT, "model.decoder.embed", "model.decoder.final", 12),
            ("LlamaForCausalLM", FLAT, "model.embed", "model.norm|lm_head", 32),
            ("MixtralForCausalLM", FLAT, "model.embed", "model.norm|lm_head", 32),
            (
                "Wav2Vec2ForCTC",
                r".*encoder.layers.\d+",
                "wav2vec2.(masked|feature|encoder.(pos|layer_norm))",
                "lm_head",
                12,
            ),
            ("SwinForImageClassification", STAGED, "swin.embeddings", "swin.layernorm|classifier", 12),
            (
                "ConvNextForImageClassification",
                STAGED,
                "convnext.embeddings",
                "convnext.layernorm|classifier",
                18,
            ),
            ("ResNetForImageClassification", STAGED, "resnet.embedder", "classifier", 16),
            (
                "SegformerForSemanticSegmentation",
                STAGED,
                r".*\.0.patch_emb",
                r".*stages.3.layer_norm|decode_head",
                8,
            ),
        ],
    ),
)
def test_transformers(name, pattern, stem, head, count):
    assert_blocks(levels(make(name)), pattern, stem, head, count)


def test_the_vit_and_swin_options_take_transformers_models():
    vit = make("ViTForImageClassification")
    assert levels(vit, "grouping=vit_layer_decay") == levels(vit)
    assert swin_summary(make("SwinForImageClassification")) == ([2, 4, 10], 13)
    assert swin_summary(make("Swinv2ForMaskedImageModeling")) == ([2, 4, 10], 13)
    with pytest.raises(ConfigError, match="Use grouping=layer_decay"):
        levels(make("BertModel"), "grouping=vit_layer_decay")


def test_a_tied_output_layer_takes_the_stems_level():
    embedding = tensors(make("GPT2LMHeadModel"), "grouping=layer_decay")["transformer.wte.weight"]
    assert (embedding["level"], embedding["tied_to"], embedding["role"]) == (
        0,
        ["lm_head.weight"],
        "embedding",
    )


def test_two_towers_are_numbered_each_alone():
    model = make("CLIPModel", text_config={"num_hidden_layers": 4})
    found = tensors(model, "grouping=layer_decay")
    assert found["text_model.embeddings.token_embedding.weight"]["lr"] == pytest.approx(1e-3 * 0.75**5)
    assert found["vision_model.embeddings.class_embedding"]["lr"] == pytest.approx(1e-3 * 0.75**13)
    assert {found[name]["lr"] for name in ("logit_scale", "text_projection.weight")} == {1e-3}
    with pytest.raises(ConfigError, match=r"grouping\.backbone=vision_model"):
        levels(model, "grouping=vit_layer_decay")
    alone = tensors(model, "grouping=vit_layer_decay", "grouping.backbone=vision_model")
    assert {t["lr"] for name, t in alone.items() if name.startswith("text")} == {1e-3}


def test_an_encoder_and_a_decoder_are_numbered_each_alone():
    found = levels(make("T5ForConditionalGeneration"))
    assert found["shared.weight"] == 0
    for side in ("encoder", "decoder"):
        own = {name: level for name, level in found.items() if name.startswith(side)}
        assert_blocks(own, rf"{side}.block.\d", "$^", f"{side}.final", 6)


@pytest.mark.parametrize(
    ("base", "keys"),
    [
        (
            lambda: make("BertForSequenceClassification"),
            {"target_modules": ["query", "word_embeddings"], "modules_to_save": ["classifier"]},
        ),
        (lambda: make("LlamaForCausalLM"), {"target_modules": ["q_proj"], "layers_to_transform": [3, 30]}),
        (vit_tiny, {"target_modules": ["qkv"], "modules_to_save": ["head"]}),
    ],
)
def test_lora_adapters_take_their_layers_rate(base, keys):
    model = base()
    expected = tensors(model, "grouping=layer_decay")
    found = tensors(meta(peft.get_peft_model, model, peft.LoraConfig(**keys)), "grouping=layer_decay")
    trained = {name.removeprefix("base_model.model."): t for name, t in found.items() if not t["frozen"]}
    assert len(trained) >= 4
    for name, tensor in trained.items():
        layer = name.split(".lora_")[0].split(".modules_to_save")[0]
        assert tensor["lr"] == expected[f"{layer}.weight"]["lr"], name


@pytest.mark.parametrize("decoder", ["Unet", "FPN", "DeepLabV3Plus"])
def test_segmentation_decoders_are_head(decoder):
    found = levels(meta(getattr(smp, decoder), "resnet18", encoder_weights=None))
    assert_blocks(found, r"encoder.layer\d.\d", "encoder.(conv|bn)1", "decoder|segmentation", 8)


def test_an_encoder_that_declares_all_patch_embeddings_first():
    found = levels(smp.Unet("mit_b0", encoder_weights=None))
    assert [found[f"encoder.patch_embed{at}.proj.weight"] for at in (1, 2, 3, 4)] == [0, 3, 5, 7]
    assert [found[f"encoder.norm{at}.weight"] for at in (1, 2, 3, 4)] == [2, 4, 6, 9]


@pytest.mark.parametrize(
    ("name", "decoder"), [("Mask2FormerForUniversalSegmentation", "transformer_module"), ("SamModel", "mask_decoder")]
)
def test_a_tasks_decoder_is_head(name, decoder):
    found = tensors(make(name), "grouping=layer_decay")
    assert {parameter["lr"] for name, parameter in found.items() if decoder in name} == {1e-3}


def test_blocks_that_are_easy_to_miss():
    speech = levels(zoo.make("transformers:Speech2TextModel")[0])
    assert [speech[f"encoder.layers.{at}.fc1.weight"] for at in range(3)] == [1, 2, 3]
    found = levels(make("HGNetV2ForImageClassification"))
    assert_blocks(found, r"encoder.stages.\d.blocks.\d", "embedder|encoder.stages.0.down", "fc", 6)


def test_a_late_layer_with_a_stems_name():
    found = levels(make("Swin2SRModel", depths=[2, 2], num_heads=[1, 1]))
    assert [found[f"encoder.stages.{at}.patch_embed.projection.weight"] for at in (0, 1)] == [2, 5]


@pytest.mark.parametrize(
    ("name", "roles"),
    [
        ("WhisperModel", {"encoder.conv1.weight": "embedding", "encoder.conv2.weight": "hidden"}),
        ("PerceiverModel", {"embeddings.latents": "other"}),
        ("ConditionalDetrModel", {"decoder.layers.0.self_attn.q_pos_proj.weight": "hidden"}),
        ("MixtralModel", {"layers.0.mlp.experts.down_proj": "experts"}),
    ],
)
def test_roles(name, roles):
    found = tensors(zoo.make(f"transformers:{name}")[0])
    assert {name: found[name]["role"] for name in roles} == roles


@pytest.mark.parametrize(("name", "bias"), [("GptOssModel", "gate_up_proj_bias"), ("XLNetModel", "r_w_bias")])
def test_biases_of_two_dimensions_get_no_decay(name, bias):
    found = tensors(zoo.make(f"transformers:{name}")[0])
    assert {parameter["weight_decay"] for name, parameter in found.items() if name.endswith(bias)} == {0}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Dinov2Model", {"cls_token", "mask_token", "position_embeddings"}),
        ("BertModel", {"position_embeddings.weight"}),
    ],
)
def test_exempt_tokens(name, expected):
    model = zoo.make(f"transformers:{name}")[0]
    plain, exempting = tensors(model), tensors(model, "grouping.exempt_tokens=true")
    changed = {name for name in plain if plain[name]["weight_decay"] != exempting[name]["weight_decay"]}
    assert changed == {f"embeddings.{name}" for name in expected}


def test_a_shared_block_is_no_contradiction():
    sizes = {"n_mamba_heads": 2, "mamba_d_state": 4, "chunk_size": 8, "adapter_rank": 2, "use_mamba_kernels": False}
    keys = {**TEXT, **sizes, "num_hidden_layers": 4, "layers_block_type": ["mamba", "hybrid"] * 2}
    plan, model, _ = build(transformers.Zamba2ForCausalLM(transformers.Zamba2Config(**keys)))
    model(IDS)
    assert plan.check.status == "checked"


@pytest.mark.parametrize("trains_all", [False, True])
@pytest.mark.parametrize("method", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_a_new_prompt_at_the_full_rate_is_no_contradiction(method, trains_all):
    base = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT))
    model = peft.get_peft_model(base, method(task_type="CAUSAL_LM", num_virtual_tokens=2))
    base.requires_grad_(trains_all)
    plan, model, _ = build(model)
    model(IDS, attention_mask=torch.ones_like(IDS))
    example = {"input_ids": IDS, "attention_mask": torch.ones_like(IDS)}
    for found in (plan, hydra_optim.plan(config("grouping=layer_decay"), model, example_inputs=example)):
        assert found.check.status == "checked"
        assert {entry.lr for entry in found.entries if entry.name.startswith("prompt_encoder")} == {1e-3}


def depths(model, example=None):
    plan = hydra_optim.plan(config("grouping=layer_decay"), model, example_inputs=example)
    return {entry.name: entry.level.depth for entry in plan.entries}


@pytest.fixture
def bert_with_new_cross_attention(tmp_path):
    transformers.BertModel(transformers.BertConfig(**TEXT)).save_pretrained(tmp_path)
    return transformers.BertModel.from_pretrained(tmp_path, is_decoder=True, add_cross_attention=True)


def test_what_from_pretrained_did_not_load_is_head(bert_with_new_cross_attention):
    model = bert_with_new_cross_attention
    by_place = depths(transformers.BertModel(model.config))
    assert by_place["encoder.layer.0.crossattention.self.key.weight"] == 3
    expected = {name: 0 if "crossattention" in name else depth for name, depth in by_place.items()}
    model.double().resize_token_embeddings(20, mean_resizing=False)
    example = {"input_ids": IDS, "encoder_hidden_states": torch.zeros(1, 2, 8).double()}
    assert depths(model) == depths(model, example) == expected

    plan, _, _ = build(model)
    model(**example)
    assert plan.check.status == "checked"
    assert "from_pretrained, which didn't load it" in plan.explain("encoder.layer.0.crossattention.self.key.weight")


def test_a_new_input_layer_of_another_shape_is_head(tmp_path):
    transformers.ViTModel(transformers.ViTConfig(**IMAGES)).save_pretrained(tmp_path)
    model = transformers.ViTModel.from_pretrained(tmp_path, num_channels=1, ignore_mismatched_sizes=True)
    found = depths(model, PIXELS[:, :1])
    assert [found[f"embeddings.patch_embeddings.projection.{name}"] for name in ("weight", "bias")] == [0, 4]


def test_weights_are_not_new_for_having_lost_their_marks(bert_with_new_cross_attention, monkeypatch):
    model = bert_with_new_cross_attention
    by_place = depths(transformers.BertModel(model.config))
    assert depths(copy.deepcopy(model)) == by_place
    with monkeypatch.context() as patched:
        patched.setenv("FSDP_CPU_RAM_EFFICIENT_LOADING", "True")
        assert depths(model) == by_place

    prune.identity(model.encoder.layer[0].output.dense, "weight")
    lora = peft.LoraConfig(target_modules=["query"], modules_to_save=["word_embeddings", "intermediate"])
    found = depths(peft.get_peft_model(model, lora))
    assert {depth for name, depth in found.items() if "word_embeddings" in name} == {4}
    assert {depth for name, depth in found.items() if "layer.0" in name and "cross" not in name} == {3}


class PromptedBert(transformers.BertModel):
    def __init__(self, config):
        super().__init__(config)
        self.embeddings.soft_prompt = torch.nn.Parameter(torch.zeros(2, 8))


def test_a_prompt_that_was_loaded_is_not_new(tmp_path):
    model = PromptedBert(transformers.BertConfig(**TEXT))
    model.save_pretrained(tmp_path)
    assert depths(model)["embeddings.soft_prompt"] == 0
    assert depths(PromptedBert.from_pretrained(tmp_path))["embeddings.soft_prompt"] == 4


def test_a_state_loads_into_a_plan_in_which_nothing_is_new_any_more(bert_with_new_cross_attention):
    model = bert_with_new_cross_attention
    _, _, optimizer = build(model)
    give_gradients(model, 0)
    optimizer.step()
    _, twin, resumed = build(transformers.BertModel(model.config))
    with pytest.warns(ConfigWarning, match="lr 0.001 -> 0.00075"):
        resumed.load_state_dict(optimizer.state_dict())
    for saved, loaded in zip(model.parameters(), twin.parameters(), strict=True):
        assert torch.equal(optimizer.state[saved]["exp_avg"], resumed.state[loaded]["exp_avg"])


@pytest.mark.parametrize(
    ("name", "pattern", "role", "count"),
    in_zoo_but(
        ["torchvision:ssdlite320_mobilenet_v3_large"],
        [
            ("torchvision:ssdlite320_mobilenet_v3_large", r"head.*module_list.\d.1.weight", "head", 12),
            ("transformers:RTDetrForObjectDetection", r".*(bbox_(embed..|head).layers.2|score_head).weight", "head", 5),
            ("diffusers:UNet2DConditionModel", r".*attn2.to_[kv].weight", "hidden", 32),
            ("transformers:DeepseekV32Model", r".*indexer.wq_b.weight", "hidden", 3),
        ],
    ),
)
def test_roles_from_the_flow(name, pattern, role, count):
    model, example = zoo.make(name)
    plan = hydra_optim.plan(config(), model, example_inputs=example)
    assert [entry.role for entry in plan.entries if re.fullmatch(pattern, entry.name)] == [role] * count
