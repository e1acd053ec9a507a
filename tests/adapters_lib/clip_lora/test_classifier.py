import open_clip
import pytest
import torch
from safetensors.torch import load_file, save_file

import dac
from adapters_lib.clip_lora import encoders
from adapters_lib.clip_lora.classifier import ClipClassifier
from adapters_lib.clip_lora.config import ClipConfig
from adapters_lib.clip_lora.training import ClipMethod, build_method
from adapters_lib.models.clip import backbone, sources
from adapters_lib.models.lora import LoRALinear
from adapters_lib.runner.data import ImageArray, Split
from adapters_lib.runner.storage import get_trainable_state
from adapters_lib.runner.training import Batch, TrainingConfig, train
from tests.adapters_lib import tiny
from tests.helpers import DEVICE, images

NAMES = ["cat", "great_white shark", "dog"]


def compute_open_clip_logits(clip, x, names=NAMES):
    prompts = [f"a photo of a {name.replace('_', ' ')}." for name in names]
    mean, std = (x.new_tensor(clip.visual.preprocess_cfg[k]).view(3, 1, 1) for k in ("mean", "std"))
    tokens = open_clip.tokenize(prompts, clip.context_length).to(x.device)
    return clip.to(x.device).eval().get_logits((x - mean) / std, tokens)[0]


def build_model(options, **changes):
    config = ClipConfig.parse(ClipConfig.drop_inactive(options | {"out": "unused"} | changes))
    config = config.apply_preset("cpu", False)
    model = ClipClassifier(
        backbone.load_backbone(config.model, config.weights), NAMES, config.prompt
    )
    model.add_adapters(config)
    return model.to(DEVICE), config


@pytest.fixture
def adapted(clip_options):
    model, config = build_model(clip_options)
    for tensor in get_trainable_state(model).values():
        tensor.data.normal_(std=0.1)
    return model, config


def test_initial_logits_and_gradients_match_open_clip(clip_options):
    model, x = build_model(clip_options)[0], images(4, (3, 16, 16)).requires_grad_()
    reference = open_clip.create_model(f"local-dir:{clip_options['weights']}")
    actual, expected = (
        (z, torch.autograd.grad(z[:, 0].sum(), x))
        for z in (model(x), compute_open_clip_logits(reference, x))
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert model.tokens.shape[1] == 10


@pytest.mark.download
def test_paper_preset_matches_pretrained_open_clip():
    model, _ = build_model({"data": "unused", "preset": "paper", "model": "ViT-B/32"})
    assert sum(p.numel() for p in model.parameters() if p.requires_grad) == 184_320
    reference, x = open_clip.create_model("ViT-B-32-quickgelu", "openai"), images(2, (3, 224, 224))
    with torch.no_grad():
        torch.testing.assert_close(
            model.eval()(x), compute_open_clip_logits(reference, x), atol=2e-3, rtol=0
        )


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("anchor", ["pretrained", "adapted"])
def test_every_lora_matrix_gets_a_gradient_after_an_attack(adapted, anchor, bf16):
    (model, config), x, y = adapted, images(3, (3, 16, 16)), torch.arange(3, device=DEVICE)
    with torch.autocast(DEVICE, torch.bfloat16, enabled=bf16):
        attacked = dac.PGD(model, 0.03, steps=2)(x, y)
        method = ClipMethod(model, config=config.model_copy(update={"anchor": anchor}))
        loss, _ = method.compute_loss(Batch(x, y), attacked)
    loss.backward()
    assert len(get_trainable_state(model)) == 2 * 2 * 6 * 2
    assert [
        name for name, tensor in get_trainable_state(model).items() if not tensor.grad.any()
    ] == []


@pytest.mark.parametrize("anchor", ["pretrained", "adapted"])
def test_loss_matches_equation_4(adapted, clip_options, anchor):
    (model, config), y = adapted, torch.arange(3, device=DEVICE)
    x, attacked = images(6, (3, 16, 16)).chunk(2)
    source = model if anchor == "adapted" else build_model(clip_options)[0]
    cosine = torch.cosine_similarity(source.compute_features(x), model.compute_features(attacked))
    expected = torch.nn.functional.cross_entropy(model(attacked), y) + 2 * (1 - cosine).mean()
    config = config.model_copy(update={"anchor": anchor, "beta": 2})
    torch.testing.assert_close(
        ClipMethod(model, config=config).compute_loss(Batch(x, y), attacked)[0], expected
    )


def test_base_weights_are_bit_identical_after_training(clip_options):
    model, config = build_model(clip_options)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    split = Split.from_images(ImageArray(torch.rand(6, 3, 16, 16).numpy()), [0, 1, 2] * 2)
    train(build_method(model, config, 6), split, TrainingConfig(3))
    changed = {n for n, tensor in model.state_dict().items() if not torch.equal(tensor, before[n])}
    assert changed == {name for name in before if "lora_" in name}


def test_attack_caches_merged_weights_and_text_until_it_ends(adapted, monkeypatch):
    (model, _), x, calls = adapted, images(3, (3, 16, 16)), []
    for owner, name in ((encoders, "encode_prompts"), (LoRALinear, "add_update")):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, f=original, n=name: calls.append(n) or f(*a))
    dac.PGD(model, steps=5)(x, [0, 1, 2])
    assert (calls.count("encode_prompts"), calls.count("add_update")) == (1, 24)
    for tensor in get_trainable_state(model).values():
        tensor.data.mul_(2)
    with dac.frozen(model):
        frozen_logits = model(x)
    torch.testing.assert_close(frozen_logits, model(x), atol=1e-4, rtol=1e-4)


def test_update_is_scaled_by_alpha_over_sqrt_rank(clip_options):
    layer = build_model(clip_options, rank=4, alpha=3)[0].clip.transformer.resblocks[0].attn.q
    layer.lora_B.data.normal_()
    x = torch.randn(2, 5, 8, device=DEVICE)
    weight = layer.weight + 1.5 * layer.lora_B @ layer.lora_A
    torch.testing.assert_close(layer(x), x @ weight.T + layer.bias)


def test_weights_file_requires_activation_suffix(tmp_path, monkeypatch):
    gelu_config = tiny.CLIP | {"quick_gelu": False}
    for name, config in (("tiny", gelu_config), ("tiny-quickgelu", tiny.CLIP)):
        monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, name, config)
    save_file(
        tiny.build_deterministic_state(open_clip.CLIP(**gelu_config)),
        path := str(tmp_path / "own.safetensors"),
    )
    with pytest.raises(ValueError, match="--model tiny-quickgelu for OpenAI's"):
        backbone.load_backbone("tiny", path)
    for name, kind in (("tiny-quickgelu", "QuickGELU"), ("tiny-gelu", "GELU")):
        mlp = backbone.load_backbone(name, path).clip.transformer.resblocks[0].mlp
        assert type(mlp.gelu).__name__ == kind


@pytest.mark.parametrize(
    ("model", "weights", "message"),
    [
        ("VitB32", "openai", "Did you mean 'ViT-B-32'"),
        ("ViT-B-32", "opnai", "Its tags: openai"),
        ("CLAP-HTSAT-tiny", __file__, "audio or a captioning model"),
        ("naflexgenlip_test", __file__, "audio or a captioning model"),
        ("ViT-S-32-alt", __file__, "Pass a whole state dict"),
    ],
)
def test_load_backbone_rejects_unsupported_weights(model, weights, message):
    with pytest.raises(ValueError, match=message):
        backbone.load_backbone(model, weights)


@pytest.mark.parametrize(
    ("model", "tag"),
    [("ViT-B-32", "openai"), ("ViT-L-14", "laion2b_s32b_b82k"), ("ViT-B-16-SigLIP", "webli")],
)
def test_moved_weights_keep_the_settings_of_their_tag(model, tag):
    expected = open_clip.get_pretrained_cfg(model, tag)
    source = sources.find_source(model, tag, __file__)
    assert (source.weights, source.quick_gelu) == (__file__, tag == "openai")
    assert source.preprocess.items() <= expected.items()
    assert source.preprocess["mean"] == expected["mean"]


def test_weights_file_gets_the_preprocessing_of_its_architecture():
    preprocess = sources.find_source("ViT-B-16-SigLIP", __file__).preprocess
    assert (preprocess["mean"], preprocess["resize_mode"]) == ((0.5, 0.5, 0.5), "squash")


@pytest.mark.parametrize("prefix", ["", "local-dir:"])
def test_model_option_takes_a_directory(clip_options, prefix):
    options = ClipConfig(data="unused", out="unused", model=f"{prefix}{clip_options['weights']}")
    assert sources.resolve_options(options)["weights"] == str(clip_options["weights"])


def test_model_with_one_tag_needs_no_weights_option():
    options = ClipConfig(data="unused", out="unused", model="ViT-B-16-SigLIP")
    assert sources.resolve_options(options)["weights"] == "webli"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda state: state | {"visual.conv1.weight": torch.ones(32, 3, 8, 8)},
            r"visual.conv1.weight has shape \(32, 3, 8, 8\), expected \(32, 3, 4, 4\)",
        ),
        (lambda state: state | {"extra": torch.ones(1)}, "the architecture has no extra"),
        (
            lambda state: {k[7:]: t for k, t in state.items() if k.startswith("visual.")},
            "does not fit.*both encoders",
        ),
        (
            lambda state: {k: t for k, t in state.items() if "resblocks.1" not in k},
            r"lacks visual.transformer.resblocks.1.ln_1.weight \(and 23 more tensors\)",
        ),
        (lambda state: {"vision_model.x": torch.ones(1)}, "transformers' tensor names"),
    ],
)
def test_mismatched_checkpoint_error_names_the_tensor(tmp_path, change, message):
    path = tiny.save_clip(tmp_path / "clip") / "open_clip_model.safetensors"
    save_file({key: t.clone() for key, t in change(load_file(path)).items()}, path)
    with pytest.raises(ValueError, match=message):
        backbone.load_backbone("", str(path.parent))


def test_failed_download_names_the_remedy(monkeypatch):
    def fail(*arguments, **options):
        raise ConnectionError("no route")

    monkeypatch.setattr(open_clip.factory, "download_pretrained", fail)
    with pytest.raises(ValueError, match=r"no route.*pass it as --weights"):
        backbone.load_backbone("ViT-B-16", "openai")
