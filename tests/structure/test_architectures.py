"""Real architectures against the autograd graph: by names alone, by the first pass, and with an example."""

from collections import Counter
from pathlib import Path

import pytest

import hydra_optim
from hydra_optim import ConfigError
from hydra_optim.grouping.groups import apply_plan
from tests.helpers import config
from tests.structure import oracle, zoo
from tests.structure.models import in_zoo_but


def named(library, names, suffix=""):
    return [f"{library}:{name}{suffix}" for name in names.split()]


# Without an example, names and declaration give these a right plan.
RIGHT = [
    *named("transformers", "ViT DeiT Beit Dinov2 IJepa Siglip ResNet RegNet HGNetV2", "ForImageClassification"),
    *named("transformers", "ConvNext MobileNetV2 PoolFormer Pvt Segformer", "ForImageClassification"),
    *named("transformers", "Bert DistilBert Roberta Electra MPNet Deberta ModernBert RoFormer", "ForMaskedLM"),
    *named("transformers", "MegatronBert Funnel ConvBert FNet SqueezeBert Ernie LayoutLM NomicBert", "ForMaskedLM"),
    *named("transformers", "Llama OPT Mistral Qwen2 Qwen3 Gemma Gemma2 Phi Phi3 Olmo Olmo2 Cohere", "ForCausalLM"),
    *named("transformers", "Bloom Falcon GPTJ GPTNeoX Mpt XGLM BioGpt CodeGen Mamba StableLm Granite", "ForCausalLM"),
    *named(
        "transformers", "T5 MT5 Bart MBart Pegasus Blenderbot M2M100 Whisper Speech2Text", "ForConditionalGeneration"
    ),
    *named("transformers", "Wav2Vec2 Hubert WavLM", "ForCTC"),
    *named("transformers", "GPT2LMHeadModel OpenAIGPTLMHeadModel XLNetLMHeadModel CLIPModel SiglipModel"),
    *named("transformers", "DetrForObjectDetection ViTMAEForPreTraining SamModel"),
    *named("torchvision", "alexnet vgg11_bn resnet18 vit_b_32 convnext_tiny mobilenet_v3_small squeezenet1_1"),
    *named("torchvision", "shufflenet_v2_x0_5 googlenet r3d_18 lraspp_mobilenet_v3_large fasterrcnn_resnet50_fpn"),
    *named("smp", "Unet FPN Linknet PSPNet DeepLabV3Plus", "/resnet18"),
    *named("smp", "Unet/vgg11 Segformer/mit_b0"),
    *named("peft", "lora/BertForSequenceClassification lora/LlamaForCausalLM ia3/GPT2LMHeadModel"),
]
# These get a wrong one, and the first pass says so.
CONTRADICTED = [
    *named("transformers", "T5Gemma BigBirdPegasus", "ForConditionalGeneration"),
    *named("transformers", "YolosForObjectDetection EomtForUniversalSegmentation"),
    *named("transformers", "HubertForCTC/large DebertaV2ForMaskedLM/v3"),
]
REFUSED = [
    *named("transformers", "XLMWithLMHeadModel GitForCausalLM FlavaModel DabDetrForObjectDetection"),
    "torchvision:ssd300_vgg16",
]
REFUSED_WITH_EXAMPLE = ["torchvision:ssd300_vgg16"]
SAMPLE = [
    *named("transformers", "T5ForConditionalGeneration CLIPModel DebertaV2ForMaskedLM/v3 XLMWithLMHeadModel"),
    *named("torchvision", "resnet18 alexnet"),
]


def plan_or_paste(model, example=None):
    """The plan, and whether it took the line of a refusal to get it."""
    try:
        return hydra_optim.plan(config("grouping=layer_decay"), model, example_inputs=example), False
    except ConfigError as error:
        cfg = config("grouping=layer_decay", *oracle.line_to_paste(error))
        return hydra_optim.plan(cfg, model, example_inputs=example), True


def learning_rates(plan):
    return {entry.name: entry.lr for entry in plan.entries}


@pytest.mark.parametrize("name", in_zoo_but(SAMPLE, RIGHT + CONTRADICTED + REFUSED))
def test_architecture(name):
    model, example = zoo.make(name)
    traced, was_refused_with_example = plan_or_paste(model, lambda: zoo.run(model, example))
    guessed, was_refused = plan_or_paste(model)
    assert (was_refused, was_refused_with_example) == (name in REFUSED, name in REFUSED_WITH_EXAMPLE)

    apply_plan(guessed, model)
    if name in CONTRADICTED:
        with pytest.raises(ConfigError, match="contradict") as said:
            zoo.first_pass(model, example)
    fed_by = oracle.feeders(model, zoo.first_pass(model, example))
    assert len(set(learning_rates(traced).values())) > 3
    assert (traced.check.status, oracle.faults(traced, fed_by)) == ("checked", [])
    if name in CONTRADICTED:
        assert oracle.faults(guessed, fed_by)
        guessed = hydra_optim.plan(config("grouping=layer_decay", *oracle.line_to_paste(said.value)), model)
    assert learning_rates(guessed) == learning_rates(traced)


def test_the_manual_has_these_counts():
    page = (Path(__file__).parents[2] / "docs/groupings.md").read_text(encoding="utf-8")
    total = len(RIGHT + CONTRADICTED + REFUSED)
    assert f"| without an example | {len(RIGHT)} | {len(CONTRADICTED)} | {len(REFUSED)} |" in page
    assert f"| with an example | {total - len(REFUSED_WITH_EXAMPLE)} | 0 | {len(REFUSED_WITH_EXAMPLE)} |" in page
    libraries = Counter(name.partition(":")[0] for name in RIGHT + CONTRADICTED + REFUSED)
    assert f"{total} architectures: {libraries['transformers']} from transformers" in page
