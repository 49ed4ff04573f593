"""Real architectures against the autograd graph and against labels, with an example and without."""

import copy
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves

import hydra_optim
from hydra_optim import ConfigError
from hydra_optim.grouping.groups import apply_plan
from tests.helpers import config
from tests.structure import oracle, zoo
from tests.structure.labels import DEVELOPED_ON, HELD_OUT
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
# These get another plan than the flow's, and the first pass says so.
STOPPED = [
    *named("transformers", "T5Gemma BigBirdPegasus", "ForConditionalGeneration"),
    *named("transformers", "YolosForObjectDetection EomtForUniversalSegmentation CanineModel"),
    *named("transformers", "HubertForCTC/large DebertaV2ForMaskedLM/v3 Wav2Vec2ConformerForCTC/letters"),
    *named("diffusers", "WanTransformer3DModel SanaTransformer2DModel LTXVideoTransformer3DModel PriorTransformer"),
    *named("transformers", "SEWDForCTC XCLIPModel GradiumPhononTTSModel"),
    *named("diffusers", "PixArtTransformer2DModel AllegroTransformer3DModel SkyReelsV2Transformer3DModel"),
    *named("monai", "BasicUNet BasicUNetPlusPlus VNet AttentionUnet DynUNet RegUNet LocalNet"),
    *named("monai", "AutoEncoder MaskedAutoEncoderViT"),
]
# For these, planning asks for an example.
REFUSED = [
    *named("transformers", "XLMWithLMHeadModel GitForCausalLM FlavaModel DabDetrForObjectDetection GroupViTModel"),
    *named("diffusers", "Flux AuraFlow Chroma OvisImage Lumina2 Bria", "Transformer2DModel"),
    *named("diffusers", "LatteTransformer3DModel HunyuanVideoTransformer3DModel AutoencoderKL"),
    *named("diffusers", "UNet1DModel UNet2DConditionModel ControlNetModel"),
    *named("open_clip", "ViT-B-32 RN50 convnext_base ViT-L-14-CLIPA swin_base_patch4_window7_224"),
    *named("monai", "UNETR SwinUNETR AHNet MedNeXt"),
    "transformers:PPDocLayoutV4Model",
    "torchvision:ssd300_vgg16",
]
# With an example, these differ from their labels. The manual says how.
MISREAD = ["transformers:GradiumPhononTTSModel", "monai:VoxelMorphUNet"]
LABELS = DEVELOPED_ON | HELD_OUT
CATALOGUE = list(dict.fromkeys([*RIGHT, *STOPPED, *REFUSED, *LABELS]))
SAMPLE = [
    *named("transformers", "T5ForConditionalGeneration CLIPModel DebertaV2ForMaskedLM/v3 XLMWithLMHeadModel"),
    *named("torchvision", "resnet18 alexnet"),
]


def plan(model, *overrides, example=None):
    return hydra_optim.plan(config("grouping=layer_decay", *overrides), model, example_inputs=example)


def learning_rates(plan):
    return {entry.name: entry.lr for entry in plan.entries}


def shapes(outputs):
    return [value.shape for value in tree_leaves(outputs) if isinstance(value, torch.Tensor)]


@pytest.mark.parametrize("name", in_zoo_but(SAMPLE, CATALOGUE))
def test_architecture(name):
    model, example = zoo.make(name)
    twin, operations, twins_operations = copy.deepcopy(model), [], []
    twins_outputs = zoo.first_pass(twin, example, twins_operations)

    traced = plan(model, example=lambda: zoo.run(model, example))
    assert traced.check.status == "checked"
    assert oracle.faults(traced, oracle.feeders(twin, twins_outputs)) == []
    if name in LABELS:
        assert all(label.misplaced(traced) for label in LABELS[name]) == (name in MISREAD)
    else:
        assert len(set(learning_rates(traced).values())) > 3

    if name in REFUSED:
        with pytest.raises(ConfigError, match=r"Pass example_inputs.*backbone\.$"):
            plan(model)
    else:
        guessed = plan(model)
        apply_plan(guessed, model)
    if name in STOPPED:
        with pytest.raises(ConfigError, match="contradict") as said:
            zoo.first_pass(model, example, operations)
        guessed = plan(model, *oracle.line_to_paste(said.value))
    else:
        assert shapes(zoo.first_pass(model, example, operations)) == shapes(twins_outputs)
    assert operations == twins_operations
    assert name in REFUSED or learning_rates(guessed) == learning_rates(traced)


def test_the_manual_has_these_counts():
    page = (Path(__file__).parents[2] / "docs/groupings.md").read_text(encoding="utf-8")
    libraries = Counter(name.partition(":")[0] for name in CATALOGUE)
    assert f"{len(CATALOGUE)} architectures: {libraries['transformers']} from transformers" in page
    assert f"| with an example | {len(HELD_OUT) - len(MISREAD)} | 0 | {len(MISREAD)} |" in page
    stopped = HELD_OUT.keys() & {*STOPPED, *REFUSED}
    wrong = set(MISREAD) - stopped
    assert f"| without an example | {len(HELD_OUT) - len(stopped | wrong)} | {len(stopped)} | {len(wrong)} |" in page
