"""Each family of open_clip models, on a tiny random configuration, against stock open_clip."""

import json

import open_clip
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import adapters_lib
from adapters_lib.clip_lora.classifier import ClipClassifier
from adapters_lib.clip_lora.config import ClipConfig
from adapters_lib.models.clip import backbone
from adapters_lib.runner import data
from tests.adapters_lib import tiny

VIT, TEXT = tiny.CLIP["vision_cfg"] | {"layers": 1}, tiny.CLIP["text_cfg"] | {"layers": 1}
WIDE_TEXT = TEXT | {"width": 16}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "a", "photo", "of", ".", *tiny.COLOURS]


def describe_timm(name, pool="avg", proj="linear", **arguments):
    names = {"timm_model_name": name, "timm_pool": pool, "timm_proj": proj}
    return {"image_size": 32, "timm_model_kwargs": arguments, **names}


TIMM_SIZES = {"embed_dim": 16, "depth": 1, "num_heads": 2}
FAMILIES = {
    "siglip": {
        "init_logit_bias": -10,
        "custom_text": True,
        "vision_cfg": describe_timm(
            "vit_base_patch16_siglip_224", "map", "none", img_size=32, **TIMM_SIZES
        ),
        "text_cfg": TEXT
        | {"no_causal_mask": True, "pool_type": "last", "proj_bias": True}
        | {"hf_tokenizer_name": "local", "vocab_size": len(WORDS)},
    },
    "convnext": {
        "vision_cfg": describe_timm("convnext_tiny", "", depths=[1] * 4, dims=[8] * 4)
        | {"timm_drop_path": 0.5}
    },
    "resnet": {"vision_cfg": {"image_size": 32, "layers": [1, 1, 1, 1], "width": 8}},
    # EVA reads its qkv weight without calling the layer.
    "eva": {
        "vision_cfg": describe_timm("eva_giant_patch14_224", "token", img_size=32, **TIMM_SIZES)
    },
    "naflex": {"vision_cfg": describe_timm("naflexvit_base_patch16_gap", **TIMM_SIZES)},
    "clipa": {"vision_cfg": VIT | {"no_ln_pre": True, "pool_type": "avg"}},
    "bert": {"text_cfg": {"hf_model_name": "bert", "hf_tokenizer_name": "local"}},
    # T5 ties two embedding tensors.
    "mt5": {"text_cfg": {"hf_model_name": "mt5", "hf_tokenizer_name": "local"}},
    "modern-text": {"text_cfg": WIDE_TEXT | {"text_arch": "modern", "eos_id": 49407}},
    "coca": {
        "custom_text": True,
        "vision_cfg": VIT | {"attentional_pool": True, "output_tokens": True},
        "text_cfg": WIDE_TEXT | {"embed_cls": True, "output_tokens": True},
        "multimodal_cfg": WIDE_TEXT,
    },
    "mammut": {
        "vision_cfg": VIT | {"output_tokens": True},
        "text_cfg": None,
        "multimodal_cfg": WIDE_TEXT,
    },
}


def save_hugging_face_files(directory, text_config):
    import transformers

    transformers.BertTokenizer({word: i for i, word in enumerate(WORDS)}).save_pretrained(directory)
    if kind := text_config.get("hf_model_name"):
        sizes = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
        sizes |= {"intermediate_size": 8, "d_ff": 8, "d_kv": 4, "vocab_size": len(WORDS)}
        transformers.AutoConfig.for_model(kind, **sizes).save_pretrained(directory / kind)
        return text_config | {"hf_model_name": str(directory / kind), "context_length": 12}
    return text_config


def save_model(directory, changes, **preprocess):
    """Write the layout of an open_clip repository, such as FARE's, with weights from torch.save."""
    directory.mkdir()
    architecture = {"embed_dim": 16, "vision_cfg": VIT, "text_cfg": TEXT} | changes
    if not architecture["text_cfg"]:
        del architecture["text_cfg"]
    elif "hf_tokenizer_name" in architecture["text_cfg"]:
        architecture["text_cfg"] = save_hugging_face_files(directory, architecture["text_cfg"])
    config = {"model_cfg": architecture, "preprocess_cfg": {"mean": [0.4, 0.5, 0.6]} | preprocess}
    (directory / "open_clip_config.json").write_text(json.dumps(config))
    clip = open_clip.create_model(f"local-dir:{directory}", pretrained_text=False)
    torch.save(tiny.build_deterministic_state(clip), directory / "open_clip_pytorch_model.bin")
    return directory


@torch.no_grad()
def compute_stock_logits(directory, paths):
    clip, preprocess = open_clip.create_model_from_pretrained(f"local-dir:{directory}")
    tokens = open_clip.get_tokenizer(f"local-dir:{directory}")(
        [f"a photo of a {name}." for name in tiny.COLOURS]
    )
    x = torch.stack([preprocess(Image.open(path)) for path in paths])
    image, text = clip.eval().encode_image(x, True), clip.encode_text(tokens, normalize=True)
    return clip.logit_scale.exp() * image @ text.T + (clip.logit_bias or 0)


def train(source, image_directory, output_directory, **options):
    defaults = {"steps": 2, "batch_size": 3, "rank": 1, "lr": 0.05, "eps_ramp": 0}
    defaults |= {"suite": "pgd20", "test_samples": 1, "preset": "cpu", "precision": "fp32"}
    return adapters_lib.train_clip(
        **defaults | source | options, data=image_directory, out=output_directory
    )


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.usefixtures("short_evaluations")
def test_family_trains_and_exports_with_stock_logits(family, image_directory, tmp_path):
    mode = {"siglip": "squash", "convnext": "longest"}.get(family, "shortest")
    weights = save_model(tmp_path / "clip", FAMILIES[family], resize_mode=mode)
    paths = sorted(image_directory.glob("test/*/0.png"))
    run = train({"weights": weights}, image_directory, tmp_path / "run", encoders="both")
    adapter = load_file(run.folder / "adapter.safetensors")
    assert [name for name, t in adapter.items() if "lora_B" in name and not t.any()] == []

    exported = adapters_lib.export(run)
    pretrained, expected = (compute_stock_logits(d, paths) for d in (weights, exported))
    assert not torch.allclose(pretrained, expected, atol=1e-3)
    zero_shot = ClipClassifier(
        backbone.load_backbone("", str(weights)), tiny.COLOURS, "a photo of a {}."
    )
    x = data.load_unlabelled(paths).load_tensors("cpu", zero_shot.transform)[0]
    torch.testing.assert_close(zero_shot(x), pretrained, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(adapters_lib.load(run)(x), expected, atol=1e-4, rtol=1e-4)
    confidences = [row["confidence"] for row in adapters_lib.predict(run, paths)]
    assert confidences == pytest.approx(expected.softmax(1).amax(1).tolist(), abs=1e-4)

    before = torch.load(weights / "open_clip_pytorch_model.bin")
    after = load_file(exported / "open_clip_model.safetensors")
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert {before[name].ndim for name in changed} <= {2, 4}  # no norm, bias or statistic


@pytest.mark.parametrize("bf16", [False, True])
def test_packed_weight_adapts_only_the_selected_rows(tmp_path, bf16):
    weights = str(save_model(tmp_path / "clip", FAMILIES["clipa"]))
    model = ClipClassifier(backbone.load_backbone("", weights), tiny.COLOURS, "{}")
    attention, x = model.clip.visual.transformer.resblocks[0].attn, torch.rand(2, 3, 16, 16)
    original, pretrained = attention.in_proj_weight.clone(), model.compute_features(x)
    model.add_adapters(ClipConfig(data="", out="", layers=("q", "v"), rank=4, alpha=3))
    down, up = (parameter for parameter in model.parameters() if parameter.requires_grad)
    up.data.normal_()
    with torch.autocast("cpu", enabled=bf16):
        q, k, v = (attention.in_proj_weight - original).chunk(3)
    torch.testing.assert_close(q, 1.5 * up[:32] @ down[:4])
    torch.testing.assert_close(v, 1.5 * up[32:] @ down[4:])
    assert not k.any()
    torch.testing.assert_close(model.compute_pretrained_features(x), pretrained)
    unmerged = model.eval()(x)
    model.merge_adapters()
    torch.testing.assert_close(model(x), unmerged)


def test_layers_that_the_encoder_lacks_are_refused(image_directory, tmp_path):
    weights = save_model(tmp_path / "clip", FAMILIES["convnext"])
    with pytest.raises(
        ValueError, match=r"no layers of type q, v\. Pass --layers with some of mlp"
    ):
        train({"weights": weights}, image_directory, tmp_path / "run", layers=("q", "v"))


@pytest.mark.slow
def test_hub_name_trains_and_loads_from_a_local_copy(image_directory, tmp_path, monkeypatch):
    weights = save_model(tmp_path / "clip", {})

    def download(model_id, filename="open_clip_pytorch_model.bin", **options):
        assert model_id == "owner/robust"
        return weights / filename

    monkeypatch.setattr(open_clip.factory, "download_pretrained_from_hf", download)
    source, x = {"model": "hf-hub:owner/robust"}, torch.rand(1, 3, 16, 16)
    run = train(source, image_directory, tmp_path / "run")
    assert torch.equal(adapters_lib.load(run)(x), adapters_lib.load(run, weights=weights)(x))
    with pytest.raises(ValueError, match="only one of --model and --weights"):
        train(source | {"weights": "openai"}, image_directory, tmp_path / "other")
