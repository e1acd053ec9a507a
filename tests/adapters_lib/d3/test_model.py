import math

import pytest
import timm
import torch
from torch import nn

import dac
from adapters_lib.d3 import adapter_setup
from adapters_lib.d3.config import D3Config
from adapters_lib.d3.model import backbone
from adapters_lib.d3.model.adapter import Adapter
from adapters_lib.d3.model.losses import ReverseCrossEntropy, build_attack_loss
from adapters_lib.runner.data import ImageArray, Split
from adapters_lib.runner.storage import get_trainable_state
from adapters_lib.runner.training import Batch, train
from tests.helpers import DEVICE, images

CONFIG = D3Config(data="unused", out="unused", steps=3, size=4, image_size=8, batch_size=4)


@pytest.fixture(scope="module")
def shared_backbone(d3_options):
    return backbone.load_backbone(str(d3_options["weights"]), "cifar").to(DEVICE)


@pytest.mark.parametrize(
    ("classes", "size", "row"),
    [
        (10, 128, (12.11, 0.95, 7.80)),
        (43, 128, (12.13, 0.96, 7.93)),
        (100, 128, (12.16, 0.99, 8.15)),
        (200, 128, (12.21, 1.04, 8.54)),
        (200, 256, (13.14, 1.97, 14.98)),
    ],
)
def test_parameter_counts_match_table_1(shared_backbone, classes, size, row):
    adapter = Adapter(shared_backbone, classes, size, reverse=False)
    trainable = sum(p.numel() for p in adapter.parameters() if p.requires_grad)
    total = trainable + shared_backbone.parameter_count
    assert (
        tuple(round(v, 2) for v in (total / 1e6, trainable / 1e6, 100 * trainable / total)) == row
    )


@pytest.mark.download
def test_new_adapter_matches_pretrained_resnet_features():
    shared_backbone, x = (
        backbone.load_backbone("timm/resnet18.tv_in1k", "imagenet"),
        torch.rand(2, 3, 32, 32),
    )
    reference = timm.create_model("resnet18.tv_in1k", pretrained=True, num_classes=0).eval()
    mean, std = (
        torch.tensor(reference.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std")
    )
    expected = reference(nn.functional.interpolate((x - mean) / std, 64, mode="bilinear"))
    features = Adapter(shared_backbone, 10, 8, reverse=False).compute_features(
        shared_backbone.apply_stem(x)
    )
    torch.testing.assert_close(features, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("count", [0, 3])
def test_conv_on_2x2_input_matches_matrix_product(count):
    reference = nn.Conv2d(5, 7, 3, padding=1).to(DEVICE).eval()
    frozen = backbone.FrozenConv(reference, nn.BatchNorm2d(7).to(DEVICE).eval())
    x = torch.randn(count, 5, 2, 2, device=DEVICE)
    torch.testing.assert_close(frozen(x), reference(x), atol=1e-4, rtol=1e-4)
    with torch.autocast(x.device.type, torch.bfloat16):
        torch.testing.assert_close(frozen(x), reference(x), atol=0.02, rtol=0.02)


@pytest.mark.parametrize("name", ["ca-ce", "ra-rce"])
def test_training_updates_only_the_adapter(shared_backbone, name):
    adapter = adapter_setup.build_adapter(name, shared_backbone, 2, CONFIG).to(DEVICE)
    before = {key: tensor.clone() for key, tensor in adapter.state_dict().items()}
    split = Split.from_images(ImageArray(torch.rand(4, 3, 8, 8).numpy()), [0, 1] * 2)
    method = adapter_setup.build_method(name, {name: adapter}, CONFIG)
    train(method, split, adapter_setup.build_training_config("ra", CONFIG))
    changed = {key for key, t in adapter.state_dict().items() if not torch.equal(t, before[key])}
    assert (
        changed
        == set(get_trainable_state(adapter))
        == {key for key in before if "backbone" not in key}
    )

    x = images(3)
    with dac.frozen(adapter):
        folded = adapter(x)
    torch.testing.assert_close(folded, adapter.eval()(x), atol=1e-4, rtol=1e-4)


def test_warm_start_keeps_source_labels(shared_backbone):
    source, adapter = (
        adapter_setup.build_adapter(name, shared_backbone, 4, CONFIG).to(DEVICE).eval()
        for name in ("ra-ce", "ra-rce")
    )
    for branch in source.branches:
        nn.init.normal_(branch.norm_out.weight)
    adapter_setup.copy_into_reverse_adapter(source, adapter)
    x = images(3)
    torch.testing.assert_close(adapter(x), source(x) / 2)


def test_distillation_mixes_teacher_predictions_into_labels():
    teacher, student = nn.Linear(5, 3), nn.Linear(5, 3)
    clean, attacked, y = torch.randn(4, 5), torch.randn(4, 5), torch.tensor([0, 1, 2, 0])
    config = CONFIG.model_copy(update={"distill": 0.25})
    method = adapter_setup.build_method("ra-ce", {"ca-ce": teacher, "ra-ce": student}, config)
    hard, soft = (
        nn.functional.cross_entropy(student(attacked), labels)
        for labels in (y, (teacher(clean) / 2).softmax(1))
    )
    torch.testing.assert_close(
        method.compute_loss(Batch(clean, y), attacked)[0], 0.75 * hard + 0.25 * soft
    )


def test_rce_tf_matches_its_formula():
    raw, y = torch.randn(6, 4), torch.tensor([0, 1, 2, 3, 0, 1])
    reverse_labels = (1 - nn.functional.one_hot(y)) / 3
    plain, tempered = (
        nn.functional.cross_entropy(raw / t, reverse_labels, reduction="none") for t in (1, 2)
    )
    weight = (1 - (-raw / 2).softmax(1)[range(6), y]) ** 3
    torch.testing.assert_close(ReverseCrossEntropy()(-raw, y), plain)
    focused = math.log(3) + weight * (tempered - math.log(3))
    torch.testing.assert_close(ReverseCrossEntropy(2, 3)(-raw, y), focused)


@pytest.mark.parametrize("classes", [2, 100])
def test_rce_tf_learns_oriented_logits(classes):
    x, model = torch.randn(classes, 64), nn.Linear(64, classes)
    y, optimizer = torch.arange(classes), torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(150):
        optimizer.zero_grad()
        adapter_setup.build_method("ca-rce", {"ca-rce": model}, CONFIG).compute_loss(
            Batch(x, y), x
        )[0].backward()
        optimizer.step()
    assert torch.equal(model(x).argmax(1), y)


def test_rce_attack_loss_follows_oriented_logits():
    # Spreading the wrong classes raises plain RCE, and does not change the prediction.
    logits = torch.tensor([[9.0, 0.0, -5.0], [0.0, 0.5, 0.5]])
    y = torch.zeros(2, dtype=torch.long)
    assert ReverseCrossEntropy()(logits, y).argmax() == 0
    assert build_attack_loss("ra-rce", CONFIG)(logits, y).argmax() == 1


@pytest.mark.parametrize(("logit_scale", "reaches_full_eps"), [(0.3, True), (-0.3, False)])
def test_rce_eps_control_follows_accuracy_not_confidence(logit_scale, reaches_full_eps):
    model = nn.Linear(50, 50, bias=False)
    model.weight.data = logit_scale * torch.eye(50)
    curriculum = adapter_setup.build_method(
        "ra-rce", {"ra-rce": model}, CONFIG.model_copy(update={"steps": 99})
    ).attack
    for _ in range(10):
        curriculum(0.25 + torch.eye(50) / 2, torch.arange(50))  # inside the bounds
        curriculum.step()
    assert (curriculum.rule.eps_scheduler.get_scale(10) == 1) == reaches_full_eps
