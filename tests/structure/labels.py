"""The levels that a model's outline suggests, model-labelled. They were written down before a plan was made.

A label is a list of trunks, each as regular expressions for its stem and for a block, and one for the head. Blocks run
as they are declared, unless several expressions, with spaces between, give another order.
What it leaves out, such as a layer between two stages, is only held against the autograd graph.
"""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Label:
    trunks: list[tuple[str, str]]
    head: str

    def misplaced(self, plan):
        """The parameters that `plan` puts at another depth."""
        depths = {entry.name: entry.level.depth for entry in plan.entries}
        expected = dict.fromkeys(_matching(self.head, depths), 0)
        for stem, block in self.trunks:
            matches = (re.match(rf"({pattern})(?=\.)", name) for pattern in block.split() for name in depths)
            blocks = {match.string: match[0] for match in matches if match}
            paths = list(dict.fromkeys(blocks.values()))
            assert paths, block
            expected |= dict.fromkeys(_matching(stem, depths), len(paths) + 1)
            expected |= {name: len(paths) - paths.index(path) for name, path in blocks.items()}
        return [name for name, depth in expected.items() if depths[name] != depth]


def _matching(pattern, names):
    found = [name for name in names if re.match(pattern, name)]
    assert found or pattern == NONE, pattern
    return found


def one(stem, block, head):
    return [Label([(stem, block)], head)]


def two(first, second, head):
    return [Label([first, second], head)]


NONE = "$^"
_STAGED = r".*stages.\d.layers.\d"
_VISION = ("vision_model.(embeddings|pre_)", r"vision_model.encoder.layers.\d")
_TIMM = ("visual.trunk.(cls|pos|patch)", r"visual.trunk.blocks.\d+")
_TEXT = ("text.(positional|token)", r"text.transformer.resblocks.\d")
_DOWN = r"model(.1.submodule){1,2}.0|model(.1.submodule){3}"  # of MONAI's nested U-Nets
_UP = r"model(.1.submodule){0,2}.2"
_DIT = r"(single_)?transformer_blocks.\d"


def _seq2seq(prefix, stem, head=NONE):
    sides = [
        (rf"{prefix}({stem}|{side}.(embed|layernorm_embed))", rf"{prefix}{side}.(layers|block).\d")
        for side in ("encoder", "decoder")
    ]
    return two(*sides, head)


_SPEECH = one(r"\w+.(masked|feature|encoder.(pos|layer_norm))", r"\w+.encoder.layers.\d", "lm_head")
_PLAIN_VIT = one(r"\w+.embeddings", r"\w+.layers.\d", r"\w+.layernorm\.|classifier")
_BERT = ("text_model.embeddings", r"text_model.encoder.layer.\d")
_LLM = one("model.embed", r"model.layers.\d", r"model.\w*norm|lm_head")
_CLIP_TEXT = ("text_model.embeddings", r"text_model.encoder.layers.\d")
_CLIP_HEAD = r"logit|.*(final_layer_|post_layer)norm|\w+_projection"
_VAE_ENCODER = r"encoder.(down_blocks.\d|mid_block).resnets.\d"
_VAE_DECODER = r"decoder.mid_block.resnets.\d decoder.up_blocks.\d.resnets.\d"
_MEDNEXT_DOWN = r"enc_stages.0.\d down_blocks.0 enc_stages.1.\d down_blocks.1 bottleneck.\d"
_MEDNEXT_UP = r"up_blocks.0 dec_stages.0.\d up_blocks.1 dec_stages.1.\d"
_COCA_IMAGE = ("visual.(class|pos|conv1|ln_pre)", r"visual.transformer.resblocks.\d")
_COCA_HEAD = "logit|visual.(proj|attn_pool|ln_post)|text.(text_proj|ln_final)"
_TIMM_STAGES = ("visual.trunk.stem", r"visual.trunk.stages.\d.blocks.\d+")

# Models that the rules were developed on. Where two readings are fair, both count.
DEVELOPED_ON = {
    "diffusers:FluxTransformer2DModel": one("time|context|x_", _DIT, "norm_out|proj_out"),
    "diffusers:SD3Transformer2DModel": one("pos|time|context", _DIT, "norm_out|proj_out"),
    "diffusers:AuraFlowTransformer2DModel": one("reg|pos|context|time", rf"(joint_)?{_DIT}", "norm_out|proj_out"),
    "open_clip:ViT-B-32": two(
        ("visual.(class|pos|conv1|ln_pre)", r"visual.transformer.resblocks.\d"),
        ("positional|token", r"transformer.resblocks.\d"),
        "visual.(proj|ln_post)|ln_final|text_proj|logit",
    ),
    "monai:UNETR": one("vit.patch", r"vit.blocks.\d+", "vit.norm|encoder|decoder|out"),
    "monai:SegResNet": one("convInit", r"down_layers.\d.[1-4]", "up_|conv_final"),
    "transformers:GPTBigCodeForCausalLM": one("transformer.w[tp]e", r"transformer.h.\d", "transformer.ln_f"),
    "transformers:Qwen2MoeForCausalLM/bf16": one("model.embed", r"model.layers.\d", "model.norm|lm_head"),
    "transformers:RwkvForCausalLM": one("rwkv.embed", r"rwkv.blocks.\d", "rwkv.ln_out|head"),
    "transformers:MobileViTForImageClassification": [
        *one(".*conv_stem", r".*encoder.layer.([01].layer.\d|[234])", ".*1x1_exp|classifier"),
        *one(".*conv_stem", r".*encoder.layer.\d.(transformer.)?layer.\d", ".*1x1_exp|classifier"),
    ],
    "transformers:CanineModel": one("char_embeddings", r"\w*encoder.layer.\d", "pooler"),
    "transformers:LukeModel": one("(entity_)?embeddings", r"encoder.layer.\d", "pooler"),
    "transformers:MarianMTModel": two(
        ("model.(shared|encoder.embed)", r"model.encoder.layers.\d"),
        ("model.decoder.embed", r"model.decoder.layers.\d"),
        NONE,
    ),
    "transformers:ProphetNetForConditionalGeneration": two(
        (r"prophetnet.(word|encoder.\w*embeddings)", r"prophetnet.encoder.layers.\d"),
        (r"prophetnet.decoder.\w*embeddings", r"prophetnet.decoder.layers.\d"),
        NONE,
    ),
    "transformers:ASTForAudioClassification": one(r"\w+.embeddings", r"\w+.layers.\d", r"\w+.layernorm\.|classifier"),
    "transformers:SEWForCTC": one(
        "sew.(masked|feature|layer_norm|encoder.(pos|layer_norm))", r"sew.encoder.layers.\d", ".*upsample|lm_head"
    ),
    "transformers:Wav2Vec2ConformerForCTC/letters": one(
        r"\w+.(masked|feature)", r"\w+.encoder.layers.\d", r"\w+.encoder.layer_norm|lm_head"
    ),
    "transformers:TimesformerForVideoClassification": one(
        "timesformer.embeddings", r".*encoder.layer.\d", "timesformer.layernorm|classifier"
    ),
    "transformers:CvtForImageClassification": one(".*stages.0.embedding", _STAGED, "layernorm|classifier"),
    "transformers:FocalNetForImageClassification": one("focalnet.embeddings", _STAGED, "focalnet.layernorm|classifier"),
    "transformers:BitForImageClassification": one("bit.embedder", _STAGED, "bit.norm|classifier"),
    "transformers:EfficientNetForImageClassification": one(r"\w+.embeddings", r".*blocks.\d+", ".*top_|classifier"),
    "transformers:DPTForDepthEstimation/shallow": one("dpt.embed", r"dpt.encoder.layer.\d", "dpt.layernorm|neck|head"),
    "transformers:GLPNForDepthEstimation": one(".*patch_embeddings.0", r".*encoder.block.\d.\d", "decoder|head"),
    "transformers:BlipForConditionalGeneration": two(
        _VISION, (".*bert.embeddings", r".*bert.encoder.layer.\d"), ".*post_layernorm|.*predictions.transform"
    ),
    "transformers:OwlViTModel": two(
        _VISION,
        ("text_model.embed", r"text_model.encoder.layers.\d"),
        r"logit|.*(final_layer_|post_layer)norm|\w+_proj",
    ),
    "transformers:AltCLIPModel": two(
        _VISION,
        (".*roberta.embeddings", r".*roberta.encoder.layers.\d"),
        r"logit|text_model.(transformation|pre_LN)|.*post_layernorm|\w+_projection",
    ),
    "transformers:TableTransformerForObjectDetection": one(
        ".*conv_encoder.model.conv1", r".*model.layer\d.\d", "model.(input|query|encoder|decoder)|class|bbox"
    ),
    "torchvision:s3d": one(r"features.[023]\.", r"features.([5-9]|1\d)", "classifier"),
    "torchvision:swin3d_t": one("patch_embed", r"features.[0246].\d", "norm|head"),
    "torchvision:inception_v3": one("Conv2d", r"Mixed_\w+", "AuxLogits|fc"),
    "torchvision:fcos_resnet50_fpn": one("backbone.body.(conv|bn)1", r"backbone.body.layer\d.\d", "backbone.fpn|head"),
    "diffusers:ChromaTransformer2DModel": one("distilled|context|x_", _DIT, "proj_out"),
    "diffusers:WanTransformer3DModel": one("patch|condition", r"blocks.\d", "scale_shift|proj_out"),
    "diffusers:SanaTransformer2DModel": one("patch|time|caption", _DIT, "scale_shift|proj_out"),
    "diffusers:LTXVideoTransformer3DModel": one("proj_in|time|caption", _DIT, "scale_shift|proj_out"),
    "diffusers:PriorTransformer": one("pos|prd|time|proj_in|embedding|encoder", _DIT, "norm_out|proj_to"),
    "diffusers:HunyuanDiT2DModel": one("text|pos|time", r"blocks.\d", "norm_out|proj_out"),
    "open_clip:ViT-B-16-SigLIP": two(_TIMM, _TEXT, "logit|visual.trunk.attn_pool|text.(ln_final|text_proj)"),
    "open_clip:EVA02-B-16": two(_TIMM, _TEXT, "logit|visual.trunk.head|text.(ln_final|text_proj)"),
    "monai:VNet": [
        *one("in_tr", r"down_tr\d+", "up_tr|out_tr"),
        *one("in_tr", r"down_tr\d+.ops.\d", "up_tr|out_tr"),
        *one("in_tr", r"(down|up)_tr\d+", "out_tr"),
        *one("in_tr", r"(down|up)_tr\d+.ops.\d", "out_tr"),
    ],
    "monai:HighResNet": one("blocks.0", "blocks.[1-9]", "blocks.1[01]"),
    "monai:resnet10": one("conv1|bn1", r"layer\d.0", "fc"),
    "monai:EfficientNetBN": one("_conv_stem|_bn0", r"_blocks.\d.\d+", "_conv_head|_bn1|_fc"),
    "monai:SEResNet50": one("layer0", r"layer[1-4].\d", "last_linear"),
    "monai:ViTAutoEnc": one("patch", r"blocks.\d", "norm|conv3d"),
    "transformers:Starcoder2ForCausalLM": one("model.embed", r"model.layers.\d", "model.norm"),
    "transformers:FalconMambaForCausalLM": one("backbone.embed", r"backbone.layers.\d", "backbone.norm_f"),
    "transformers:CTRLLMHeadModel": one("transformer.w", r"transformer.h.\d", "transformer.layernorm|lm_head"),
    "transformers:NystromformerForMaskedLM": one(r"\w+.embeddings", r"\w+.encoder.layer.\d", "cls"),
    "transformers:MobileViTV2ForImageClassification": [
        *one(".*conv_stem", r".*encoder.layer.([01].layer.\d|[234])", "classifier"),
        *one(".*conv_stem", r".*encoder.layer.\d.(transformer.)?layer.\d", "classifier"),
    ],
    "transformers:FSMTForConditionalGeneration": _seq2seq("model.", "shared"),
    "transformers:LongT5ForConditionalGeneration": _seq2seq("", "shared", ".*final_layer_norm"),
    "transformers:PLBartForConditionalGeneration": _seq2seq("model.", "shared"),
    "transformers:UniSpeechSatForCTC": _SPEECH,
    "transformers:Data2VecAudioForCTC": _SPEECH,
    "transformers:VivitForVideoClassification": _PLAIN_VIT,
    "transformers:ViTMSNForImageClassification": _PLAIN_VIT,
    "transformers:SwiftFormerForImageClassification": one(
        r"\w+.patch_embed", r".*network.\d.blocks.\d", "norm|head|dist"
    ),
    "transformers:PvtV2ForImageClassification": one(".*layers.0.patch", r".*layers.\d.blocks.\d", "classifier"),
    "transformers:HieraForImageClassification": one("hiera.embed", r".*stages.\d.layers.\d+", ".*pooler|classifier"),
    "transformers:MobileNetV1ForImageClassification": one(".*conv_stem", r"\w+.layer.\d+", "classifier"),
    "transformers:UperNetForSemanticSegmentation": one("backbone.embedder", _STAGED, "decode_head|auxiliary"),
    "transformers:DepthAnythingForDepthEstimation/whole": one(
        "backbone.embeddings", r"backbone.encoder.layer.\d+", "backbone.layernorm|neck|head"
    ),
    "transformers:ChineseCLIPModel": two(_VISION, _BERT, r"logit|.*post_layernorm|\w+_projection"),
    "transformers:AlignModel": two(
        ("vision_model.embeddings", r"vision_model.encoder.blocks.\d+"), _BERT, "temperature|.*pooler|text_projection"
    ),
    "transformers:GroupViTModel": two(
        ("vision_model.embeddings", _STAGED),
        ("text_model.embeddings", r"text_model.encoder.layers.\d"),
        r"logit|.*final_layer_norm|vision_model.layernorm|\w+_projection",
    ),
    "transformers:CLIPSegForImageSegmentation/whole": two(
        ("clip.vision_model.(embeddings|pre_)", r"clip.vision_model.encoder.layers.\d+"),
        ("clip.text_model.embeddings", r"clip.text_model.encoder.layers.\d+"),
        r"decoder|clip.(logit|\w+_projection|.*(final_layer_|post_layer)norm)",
    ),
    "torchvision:r2plus1d_18": one("stem", r"layer\d.\d", "fc"),
    "torchvision:mvit_v2_s": one("conv_proj|pos", r"blocks.\d+", "norm|head"),
    "torchvision:mobilenet_v2": one("features.0", "features.([1-9]|1[0-7])", "features.18|classifier"),
    "torchvision:fcn_resnet50": one("backbone.(conv|bn)1", r"backbone.layer\d.\d", "classifier"),
    "diffusers:PixArtTransformer2DModel": one("pos|adaln|caption", _DIT, "scale_shift|proj_out"),
    "diffusers:MochiTransformer3DModel": one("pos|patch|time", _DIT, "norm_out|proj_out"),
    "diffusers:CogView3PlusTransformer2DModel": one("patch|time", _DIT, "norm_out|proj_out"),
    "diffusers:LatteTransformer3DModel": two(
        ("pos|adaln|caption", _DIT), (NONE, r"temporal_transformer_blocks.\d"), "scale_shift|proj_out"
    ),
    "diffusers:OvisImageTransformer2DModel": one("time|context|x_", _DIT, "norm_out|proj_out"),
    "diffusers:StableAudioDiTModel": one("time|global|cross|preprocess|proj_in", _DIT, "proj_out|postprocess"),
    "open_clip:ViT-B-16-SigLIP2": two(_TIMM, _TEXT, "logit|visual.trunk.attn_pool|text.(ln_final|text_proj)"),
    "open_clip:PE-Core-B-16": two(_TIMM, _TEXT, "logit|visual.trunk.(attn_pool|head)|text.(ln_final|text_proj)"),
    "monai:AttentionUnet": [
        *one("model.0", _DOWN, ".*(attention|upconv|merge)|model.2"),
        *one(NONE, f"model.0|{_DOWN}", ".*(attention|upconv|merge)|model.2"),
    ],
    "monai:UNet": [
        *one("model.0", _DOWN, _UP),
        *one(NONE, f"model.0|{_DOWN}", _UP),
        *one("model.0", f"{_DOWN}|model(.1.submodule){{1,2}}.2", "model.2"),
        *one(NONE, f"model.0|{_DOWN}|{_UP}", NONE),
    ],
    "monai:SegResNetDS": [
        *one("encoder.conv_init", r"encoder.layers.\d.blocks.\d", "up_layers"),
        *one("encoder.conv_init", r"(encoder.|up_)layers.\d.blocks.\d", "up_layers.2.head"),
    ],
    "monai:Regressor": [*one(NONE, r"net.layer_\d", "final"), *one("net.layer_0", "net.layer_[123]", "final")],
    "monai:FlexibleUNet": one("encoder.(_conv_stem|_bn0)", r"encoder._blocks.\d.\d+", "decoder|segmentation"),
    "monai:SEResNext50": one("layer0", r"layer[1-4].\d", "last_linear"),
    "transformers:OlmoeForCausalLM/bf16": _LLM,
    "transformers:GlmForCausalLM": _LLM,
    "transformers:PersimmonForCausalLM": _LLM,
    "transformers:RecurrentGemmaForCausalLM": _LLM,
    "transformers:YosoForMaskedLM": one("yoso.embeddings", r"yoso.encoder.layer.\d", "cls"),
    "transformers:RemBertForMaskedLM": one(".*embedding", r"rembert.encoder.layer.\d", "cls"),
    "transformers:LEDForConditionalGeneration": _seq2seq("led.", "shared"),
    "transformers:UMT5ForConditionalGeneration": _seq2seq("", "shared", ".*final_layer_norm"),
    "transformers:PegasusXForConditionalGeneration": _seq2seq("model.", "shared", "model.(en|de)coder.layer_norm"),
    "transformers:MoonshineForConditionalGeneration": two(
        ("model.encoder.(conv|groupnorm)", r"model.encoder.layers.\d"),
        ("model.decoder.embed", r"model.decoder.layers.\d"),
        "model.(encoder.layer_norm|decoder.norm)",
    ),
    "transformers:SEWDForCTC": one(
        "sew_d.(masked|feature|layer_norm|encoder.(pos|encoder.(rel|LayerNorm)))",
        r".*encoder.layer.\d",
        ".*upsample|lm_head",
    ),
    "transformers:Wav2Vec2BertForCTC/letters": _SPEECH,
    "transformers:VideoMAEForVideoClassification": one(r"\w+.embeddings", r".*encoder.layer.\d", "fc_norm|classifier"),
    "transformers:ConvNextV2ForImageClassification": one(r"\w+.embeddings", _STAGED, r"\w+.layernorm|classifier"),
    "transformers:TextNetForImageClassification": one("textnet.stem", r".*stages.\d.stage.\d", "fc"),
    "transformers:VitDetModel": one("embeddings", r"encoder.layer.\d", NONE),
    "transformers:ViltModel": one("embeddings", r"encoder.layer.\d", "layernorm|pooler"),
    "transformers:XCLIPModel": two(_VISION, _CLIP_TEXT, f"{_CLIP_HEAD}|mit|prompts"),
    "transformers:Owlv2Model": two(_VISION, _CLIP_TEXT, _CLIP_HEAD),
    "transformers:ZoeDepthForDepthEstimation/whole": one(".*embeddings", r"backbone.beit.layers.\d+", r"neck|\w+_head"),
    "transformers:Data2VecVisionForSemanticSegmentation/whole": one(
        r"\w+.embeddings", r"\w+.encoder.layer.\d+", r"fpn|\w+_head"
    ),
    "transformers:PatchTSTForPrediction": one("model.encoder.(embedder|pos)", r"model.encoder.layers.\d", "head"),
    "diffusers:CogView4Transformer2DModel": one("patch|time", _DIT, "norm_out|proj_out"),
    "diffusers:Lumina2Transformer2DModel": [
        *one(r"x_|time|\w+_refiner", r"layers.\d", "norm_out"),
        *two(("x_|time", r"(noise_refiner|layers).\d"), (NONE, r"(context_refiner|layers).\d"), "norm_out"),
    ],
    "diffusers:HunyuanVideoTransformer3DModel": [
        *one("x_|context|time", _DIT, "norm_out|proj_out"),
        *one("context_embedder.(time|proj_in)", rf".*refiner_blocks.\d|{_DIT}", "norm_out|proj_out"),
    ],
    "diffusers:AllegroTransformer3DModel": one("pos|adaln|caption", _DIT, "scale_shift|proj_out"),
    "diffusers:QwenImageTransformer2DModel": one("time|txt|img", _DIT, "norm_out|proj_out"),
    "diffusers:DiTTransformer2DModel": one("pos_embed", _DIT, "proj_out"),
    "diffusers:AutoencoderKL": [
        *one("encoder.conv_in", _VAE_ENCODER, "encoder.conv_(norm_)?out|decoder|.*quant_conv"),
        *one("encoder.conv_in", f"{_VAE_ENCODER} {_VAE_DECODER}", "decoder.conv_(norm_)?out"),
    ],
    "monai:AHNet": [
        *one("conv1|bn0", r"layer\d.\d", "up|dense|trans|psp|final"),
        *one("conv1|bn0", r"layer\d.\d|dense\d.denselayer\d", "psp|final"),
    ],
    "monai:AutoEncoder": [
        *one(NONE, r"encode.encode_\d", "decode"),
        *one("encode.encode_0", "encode.encode_[12]", "decode"),
        *one(NONE, r"\w+code.\w+code_\d", NONE),
    ],
    "monai:BasicUNetPlusPlus": [
        *one("conv_0_0", "conv_[1-4]_0", "upcat|final"),
        *one(NONE, r"conv_\d_0", "upcat|final"),
        *one(NONE, r"conv_\d_0 upcat_3_1 upcat_2_2 upcat_1_3 upcat_0_4", "final"),
    ],
    "monai:MedNeXt": [
        *one("stem", _MEDNEXT_DOWN, "up_|dec_|out_"),
        *one("stem", r"enc_stages.\d.\d|bottleneck.\d", "up_|dec_|out_"),
        *one("stem", f"{_MEDNEXT_DOWN} {_MEDNEXT_UP}", "out_"),
        *one("stem", r"(enc|dec)_stages.\d.\d|bottleneck.\d", "out_"),
        *one("stem", rf"enc_stages.\d.\d bottleneck.\d {_MEDNEXT_UP}", "out_"),
    ],
    "monai:RegUNet": [
        *one(NONE, r"encode_convs.\d|bottom_block", "output"),
        *one("encode_convs.0.0", r"(encode_convs.\d|bottom_block).1", "output"),
    ],
    "monai:Discriminator": [*one(NONE, r"net.layer_\d", "final"), *one("net.layer_0", "net.layer_[123]", "final")],
    "open_clip:coca_ViT-B-32": [
        *two(_COCA_IMAGE, _TEXT, f"{_COCA_HEAD}|text_decoder"),
        Label(
            [_COCA_IMAGE, _TEXT, (NONE, r"text_decoder.resblocks.\d"), (NONE, r"text_decoder.cross_attn.\d")],
            _COCA_HEAD,
        ),
    ],
    "open_clip:convnext_base": two(
        _TIMM_STAGES, ("positional|token", r"transformer.resblocks.\d"), "logit|text_proj|ln_final|visual.(trunk.)?head"
    ),
    "open_clip:MobileCLIP-S1": two(_TIMM_STAGES, _TEXT, "logit|visual.trunk.(final|head)|text.(ln_final|text_proj)"),
    "smp:UnetPlusPlus/densenet121": one(
        "encoder.features.(conv|norm)0", r".*denselayer\d+", "encoder.features.norm5|decoder|segmentation"
    ),
    "smp:MAnet/mobilenet_v2": one(
        "encoder.features.0", "encoder.features.([1-9]|1[0-7])", "encoder.features.18|decoder|segmentation"
    ),
}

_BARE_LLM = one("embed_tokens", r"layers.\d", "norm|final_layernorm")
_DETECTOR = one(
    "backbone.model.embedder", r"backbone.model.encoder.stages.\d.blocks.\d", "encoder|enc_|decoder|denoising"
)
_OPEN_CLIP_TEXT = ("positional|token", r"transformer.resblocks.\d")
_UNET_DOWN = r"(down_blocks.\d|mid_block).resnets.\d"
_ENCODE, _DECODE = r"encode_convs.\d", r"decode_convs.\d"
_TINY_ENCODER = r"encoder.layers.([1345789]|1[123])"

# Chosen and labelled after the rules were last changed. Move a model up once it has been used to change one.
HELD_OUT = {
    "transformers:EsmcModel": _BARE_LLM,
    "transformers:GlmMoeDsaModel": _BARE_LLM,
    "transformers:FalconH1Model": _BARE_LLM,
    "transformers:Olmo3Model": _BARE_LLM,
    "transformers:HeliumModel": _BARE_LLM,
    "transformers:Gemma3TextModel": _BARE_LLM,
    "transformers:HyperCLOVAXModel": _BARE_LLM,
    "transformers:GradiumPhononTTSModel": one("embed|bos|audio|num_speakers|duration", r"layers.\d", "norm"),
    "transformers:VisualBertModel": one("embeddings", r"encoder.layer.\d", "pooler"),
    "transformers:BigBirdModel": one("embeddings", r"encoder.layer.\d", "pooler"),
    "transformers:MraModel": one("embeddings", r"encoder.layer.\d", NONE),
    "transformers:XLMRobertaXLModel": one("embeddings", r"encoder.layer.\d", "encoder.LayerNorm|pooler"),
    "transformers:Tipsv2VisionModel": one("embeddings", r"encoder.layer.\d", "layernorm"),
    "transformers:GraniteDoclingVisionModel": one("embeddings", r"encoder.layers.\d", "post_layernorm|connector"),
    "transformers:Qwen2AudioEncoder": one("conv|embed", r"layers.\d", "layer_norm"),
    "transformers:BlenderbotSmallModel": _seq2seq("", "shared"),
    "transformers:PPOCRV6TinyRecModel": one("backbone.encoder.convolution", r".*encoder.blocks.\d.blocks.\d", NONE),
    "transformers:PPOCRV5ServerRecModel": one("backbone.embedder", r".*stages.\d.blocks.\d", NONE),
    "transformers:PPDocLayoutV4Model": _DETECTOR,
    "transformers:SamHQModel": one(
        "vision_encoder.(pos|patch)", r"vision_encoder.layers.\d", "vision_encoder.neck|prompt_encoder|mask_decoder"
    ),
    "transformers:Aimv2Model": two(_VISION, _CLIP_TEXT, r"logit|\w+_model.(rms_norm|head)|\w+_projection"),
    "transformers:MetaClip2Model": two(_VISION, _CLIP_TEXT, _CLIP_HEAD),
    "diffusers:CosmosTransformer3DModel": one("patch|learnable|time", _DIT, "norm_out|proj_out"),
    "diffusers:SkyReelsV2Transformer3DModel": one("patch|condition", r"blocks.\d", "scale_shift|proj_out"),
    "diffusers:BriaTransformer2DModel": one("time|context|x_", _DIT, "norm_out|proj_out"),
    "diffusers:LuminaNextDiT2DModel": one("patch|time", r"layers.\d", "norm_out"),
    "diffusers:AutoencoderTiny": [
        *one(r"encoder.layers.0\.", _TINY_ENCODER, "encoder.layers.14|decoder"),
        *one(r"encoder.layers.0\.", f"{_TINY_ENCODER}|decoder.layers.([234789]|1[2347])", "decoder.layers.18"),
    ],
    "diffusers:UNet1DModel": [
        *one(NONE, _UNET_DOWN, "up_blocks"),
        *one(NONE, rf"{_UNET_DOWN} up_blocks.\d.resnets.\d", NONE),
    ],
    "diffusers:ControlNetModel": one("conv_in|time|controlnet_cond", _UNET_DOWN, "controlnet_(down|mid)"),
    "monai:SegResNetVAE": [
        *one("convInit", r"down_layers.\d.[1-4]", "up_|conv_final|vae"),
        *one("convInit", r"down_layers.\d.[1-4]|up_layers.\d", "conv_final|vae_conv_final"),
    ],
    "monai:LocalNet": [
        *one(NONE, _ENCODE, "decode|output"),
        *one(NONE, f"{_ENCODE}|{_DECODE}", "output"),
        *one("encode_convs.0.0", f"{_ENCODE}.1", "decode|output"),
        *one("encode_convs.0.0", f"({_ENCODE}|{_DECODE}).1", "output"),
    ],
    "monai:VoxelMorphUNet": [
        *one("net.0.0", "net.0(.1.submodule)+.0", r"net.0(.1.submodule)*.2|net.1"),
        *one("net.0.0", "net.0(.1.submodule)+.0|net.0(.1.submodule)*.2|net.1.final_conv_[01]", "net.1.final_conv_out"),
    ],
    "monai:MaskedAutoEncoderViT": one("cls|patch", "blocks.[0-2]", "blocks.3|mask|decoder"),
    "monai:PatchDiscriminator": one("initial", r"\d", "final"),
    "monai:VQVAE": [
        *one(r"encoder.blocks.0\.", "encoder.blocks.([1235679]|1[01])", "encoder.blocks.12|decoder|quantizer"),
        *one(r"encoder.blocks.0\.", "(en|de)coder.blocks.([1235679]|1[01])", "decoder.blocks.12"),
    ],
    "open_clip:ViT-L-14-CLIPA": two(
        ("visual.(class|pos|conv1)", r"visual.transformer.resblocks.\d"),
        _OPEN_CLIP_TEXT,
        "visual.(proj|ln_post)|ln_final|text_proj|logit",
    ),
    "open_clip:ViTamin-S": two(_TIMM, _TEXT, "logit|visual.(trunk.fc_norm|head)|text.(ln_final|text_proj)"),
    "open_clip:swin_base_patch4_window7_224": two(
        ("visual.trunk.patch", r"visual.trunk.layers.\d.blocks.\d+"),
        _OPEN_CLIP_TEXT,
        "logit|text_proj|ln_final|visual.head",
    ),
    "smp:UPerNet/efficientnet-b0": one(
        "encoder._(conv_stem|bn0)", r"encoder._blocks.\d+", "encoder._(conv_head|bn1)|decoder|segmentation"
    ),
    "smp:DeepLabV3/mobileone_s0": one("encoder.stage0", r"encoder.stage[1-4].\d+", "decoder|segmentation"),
}
