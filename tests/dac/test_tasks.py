"""Tasks, layers and masks, against closed forms and the stock libraries."""

import json

import pytest
import torch
import torchattacks
from scipy import stats
from torch import nn
from torch.nn import functional

import dac
from dac import tasks
from tests.helpers import DEVICE, FunctionModule, Wrapped, distance, images, linear

EPS = 0.02
FULL_STRENGTH = {"schedule": dac.schedules.constant(0)}
ONE_STEP = {"steps": 1, "random_start": False}


def make_regression_task(sample_count=30):
    model, x = linear(20, 1), 0.1 + 0.8 * images(sample_count, [20])
    return model, x, model(x).detach()[:, 0] + 0.2 * images(sample_count, []) - 0.1


def compute_sign_step(x, loss):
    return x + EPS * torch.autograd.grad(loss, x)[0].sign()


def test_regression_score_and_interval_equal_the_closed_form():
    model, x, y = make_regression_task()
    errors, shift = (model(x)[:, 0] - y).abs().detach().cpu(), model.weight.abs().sum().item()
    result = dac.evaluate(model, x, y, eps=EPS, task=tasks.Regression(), batch_size=16)
    assert result.clean_score == pytest.approx(errors.mean().item())
    assert result.robust_score == pytest.approx(errors.mean().item() + EPS * shift)
    interval = stats.ttest_1samp(errors + EPS * shift, 0).confidence_interval()
    assert json.loads(json.dumps(result.to_dict()))["robust_interval"] == pytest.approx(interval)
    assert (result.warnings, "mean absolute error" in str(result)) == ((), True)
    with pytest.raises(AttributeError, match="robust_score"):
        _ = result.robust_accuracy
    curve = dac.robustness_curve(model, x, y, eps=[0.01, EPS], task=tasks.Regression())
    assert curve.scores == pytest.approx([result.clean_score + e * shift for e in curve.eps])


@pytest.mark.parametrize(
    ("before", "message"),
    [(lambda x: 2 * x.detach() - x, "black-box"), (lambda x: 0 * x, "gradient was zero")],
)
def test_masked_regression_model_gets_a_warning(before, message):
    model, x, y = make_regression_task()
    result = dac.evaluate(Wrapped(model, before), x, y + 1, eps=EPS, task=tasks.Regression())
    assert any(message in warning for warning in result.warnings)


def test_randomized_regression_model_is_scored_by_its_expectation():
    model, x, y = make_regression_task(8)
    noisy = Wrapped(model, after=lambda output: output + 0.05 * torch.randn_like(output))
    result = dac.evaluate(noisy, x, y + 1, eps=EPS, task=tasks.Regression(), suite="pgd20")
    expected = (y + 1 - model(x)[:, 0]).mean() + EPS * model.weight.abs().sum()
    assert result.robust_score == pytest.approx(expected.item(), abs=0.01)


@pytest.mark.parametrize("output_key", [None, "pooled"])
def test_embedding_worst_case_is_the_worst_corner(output_key):
    layer, x = linear(2, 8), 0.3 + 0.4 * images(20, [2])
    model = Wrapped(layer, after=lambda z: {"tokens": torch.stack([z, z], 1), "pooled": z})
    target = layer(x).detach()
    corners = 0.25 * x.new_tensor([[1, 1], [1, -1], [-1, 1], [-1, -1]])
    similarities = functional.cosine_similarity(layer(x + corners[:, None]), target[None], dim=2)
    result = dac.evaluate(model, x, target, eps=0.25, task=tasks.Embedding(output_key))
    assert result.robust_score == pytest.approx(similarities.amin(0).mean().item(), abs=1e-4)
    assert result.warnings == ()


def test_custom_loss_receives_an_output_that_has_no_logits():
    model, x, y = make_regression_task()
    encoder = Wrapped(model, after=lambda z: {"pooled": z[:, 0]})
    attack = dac.PGD(encoder, EPS, loss=lambda output, y: (output["pooled"] - y).abs(), **ONE_STEP)
    expected = compute_sign_step(x.requires_grad_(), (model(x)[:, 0] - y).abs().sum())
    torch.testing.assert_close(dac.Curriculum(attack)(x, y), expected)


@pytest.mark.parametrize("name", ["BIM", "FGSM"])
def test_curriculum_gives_torchattacks_a_task(name):
    model, x, y = make_regression_task()
    attack = (
        torchattacks.FGSM(model, EPS) if name == "FGSM" else torchattacks.BIM(model, EPS, EPS, 1)
    )
    curriculum = dac.Curriculum(attack, **FULL_STRENGTH, task=tasks.Regression())
    expected = compute_sign_step(x.requires_grad_(), functional.mse_loss(model(x)[:, 0], y))
    torch.testing.assert_close(curriculum(x, y), expected)


def test_segmentation_resizes_logits_and_weights_classes():
    model, x = nn.Conv2d(3, 4, 2, 2).to(DEVICE), (0.1 + 0.8 * images(4)).requires_grad_()
    logits, weight = (
        functional.interpolate(model(x), 8, mode="bilinear"),
        x.new_tensor([1, 9, 3, 0]),
    )
    y = torch.randint(4, (4, 8, 8)).to(DEVICE)
    expected = compute_sign_step(x, functional.cross_entropy(logits, y, weight))
    task = tasks.Segmentation(weight.cpu())
    torch.testing.assert_close(dac.PGD(model, EPS, task=task, **ONE_STEP)(x, y), expected)
    result = dac.evaluate(model, x, y, eps=EPS, task=task, suite="pgd20")
    assert result.clean_score == result.clean_accuracy == (logits.argmax(1) == y).float().mean()
    with pytest.raises(ValueError, match=r"ambiguous.*Segmentation\(\)"):
        dac.PGD(model)(x, y)


@pytest.mark.parametrize("output_count", [1, 3])
def test_regression_targets_without_a_task_are_refused(output_count):
    model, x = linear(20, output_count), images(8, [20])
    with pytest.raises(ValueError, match=r"ambiguous.*Regression\(\)"):
        dac.evaluate(model, x, images(8, [output_count]), eps=EPS)


def test_tuple_output_is_read_if_the_logits_are_first_or_named(model, xy):
    expected = dac.PGD(model, **ONE_STEP)(*xy)
    logits_first = Wrapped(model[:-1], after=lambda features: (model[-1](features), features))
    assert torch.equal(dac.PGD(logits_first, **ONE_STEP)(*xy), expected)
    logits_last = Wrapped(logits_first, after=lambda output: output[::-1])
    task = tasks.Classification(output_key=1)
    assert torch.equal(dac.PGD(logits_last, task=task, **ONE_STEP)(*xy), expected)


class Detector(nn.Module):
    """Returns its losses only in training mode, as torchvision's detectors do."""

    def __init__(self):
        super().__init__()
        self.dropout, self.head = nn.Dropout(), linear(20, 4)

    def forward(self, images, targets=None):
        assert self.training
        pairs = zip(self.head(self.dropout(images)), targets, strict=True)
        errors = torch.stack([(box - target["boxes"]).abs().mean() for box, target in pairs])
        return {"loss_box": errors.mean(), "loss_constant": errors.new_ones(())}


def test_model_loss_is_attacked_and_scored_per_sample():
    model, x = Detector().eval(), 0.1 + 0.8 * images(5, [20])
    targets = [{"boxes": images(count, [4]) + 5 * count} for count in range(1, 6)]
    gradient = -model.head.weight.mean(0)
    attack = dac.PGD(model, EPS, task=tasks.ModelLoss())
    for run in attack, dac.Curriculum(attack):
        torch.testing.assert_close(run(x, targets), x + EPS * gradient.sign())
    losses = 1 + torch.stack([t["boxes"].mean() for t in targets]) - model.head(x).mean(1)
    worst = (losses + EPS * gradient.abs().sum()).detach().cpu()
    result = dac.evaluate(model, x, targets, eps=EPS, task=attack.task, suite="pgd20")
    assert result.robust_interval == pytest.approx(
        stats.ttest_1samp(worst, 0).confidence_interval()
    )
    assert not model.training


def test_own_task_with_a_score_that_has_no_gradient():
    class WithinTolerance(tasks.Task):
        score_name, higher_is_better = "hit rate", True

        def compute_loss(self, output, target):
            return (output[:, 0] - target).square()

        def compute_score(self, output, target):
            return ((output[:, 0] - target).abs() < 0.1).float()

    model, x, y = make_regression_task()
    worst_errors = (model(x)[:, 0] - y).abs() + EPS * model.weight.abs().sum()
    result = dac.evaluate(model, x, y, eps=EPS, task=WithinTolerance())
    assert 0 < result.robust_score == pytest.approx((worst_errors < 0.1).float().mean().item())
    assert result.robust_score < result.clean_score == 1
    del WithinTolerance.higher_is_better
    with pytest.raises(ValueError, match="set its higher_is_better"):
        dac.evaluate(model, x, y, eps=EPS, task=WithinTolerance())


def test_calls_that_a_regression_cannot_support_are_refused():
    (model, x, y), task = make_regression_task(), tasks.Regression()
    with pytest.raises(ValueError, match="minimum-norm"):
        dac.Curriculum(torchattacks.CW(model), task=task)(x, y)
    with pytest.raises(ValueError, match="needs class logits"):
        dac.Curriculum(dac.PGD(model, task=task), 9, criterion=dac.criteria.misclassified)(x, y)
    with pytest.raises(ValueError, match="clean sample is NaN"):
        dac.evaluate(model, x, y / 0 * 0, eps=EPS, task=task)


def test_multi_label_data_may_start_with_one_label_per_row():
    model, x = linear(20, 3), (0.1 + 0.8 * images(3, [20])).requires_grad_()
    first, second = torch.eye(3).to(x), 1 - torch.eye(3).to(x)
    attack = dac.PGD(model, EPS, **ONE_STEP)
    attack(x, first), attack(x, second)  # an accelerator reports the second batch one call later
    loss = functional.binary_cross_entropy_with_logits(model(x), second)
    torch.testing.assert_close(attack(x, second), compute_sign_step(x, loss))
    with pytest.raises(ValueError, match="MultiLabel"):
        dac.evaluate(model, [(x, first), (x, second)], eps=EPS, batch_size=3, suite="pgd20")


@pytest.mark.parametrize("task", [tasks.Regression(), tasks.Embedding(), tasks.MultiLabel()])
def test_chance_loss_is_the_loss_of_a_constant_model(task):
    x, y = images(6, [20]), task.prepare_target(images(6, [4]).round())
    output = task.compute_output(model := linear(20, 4), x, y)
    constant_output = task.compute_output(model, x.mean(0).expand_as(x), y)
    expected = task.compute_loss(constant_output, y)
    torch.testing.assert_close(task.compute_chance_loss(output, y), expected)


@pytest.mark.parametrize("name", ["linf", "l2", "l1", "FGSM", "APGD"])
def test_mask_limits_each_sample_and_keeps_the_whole_budget(name):
    model, x = nn.Sequential(nn.Flatten(), linear(48, 2)), 0.2 + 0.6 * images(8, (3, 4, 4))
    y, mask = model(x).argmax(1), images(8, (1, 4, 4)) < 0.4
    if is_native := name.startswith("l"):
        attack = dac.PGD(model, EPS, norm=name, steps=20)
    else:
        attack = getattr(torchattacks, name)(model, eps=0.2)
    adversarial = dac.Curriculum(attack)(x, y, mask=mask)
    assert torch.equal(adversarial.where(~mask, x), x)
    if not is_native:
        assert (model(adversarial).argmax(1) != y).any()
        return
    gradient = (model[1].weight[1 - y] - model[1].weight[y]).view_as(x) * mask
    gain = (gradient * (attack(x, y, mask=mask) - x)).flatten(1).sum(1)
    dual = {"linf": "l1", "l2": "l2", "l1": "linf"}[name]
    assert gain.tolist() == pytest.approx((EPS * distance(gradient, 0 * x, dual)).tolist(), 0.01)


def test_patch_may_take_the_whole_range_only_with_a_mask(model, xy):
    (x, y), mask = xy, torch.zeros(8, 8, dtype=torch.bool)
    mask[:3, :3] = True
    attack = dac.PGD(model, 1.0, steps=1)
    adversarial = attack(x, y, mask=mask)
    assert adversarial[..., :3, :3].unique().tolist() == [0, 1]
    assert torch.equal(adversarial[..., 3:, :], x[..., 3:, :])
    with pytest.raises(ValueError, match="For a patch, pass mask="):
        attack(x, y)
    with pytest.raises(ValueError, match="does not broadcast"):
        attack(x, y, mask=mask[:3])


def test_layer_is_attacked_and_every_weight_gets_its_gradient():
    embedding, head = nn.Embedding(9, 4).to(DEVICE), linear(12, 2)
    model = nn.Sequential(embedding, nn.Flatten(), head)
    tokens = torch.randint(9, (20, 3)).to(DEVICE)
    y = model(tokens).argmax(1)
    delta = 0.1 * (head.weight[1 - y] - head.weight[y]).sign()
    expected_logits = head(embedding(tokens).flatten(1) + delta)
    expected = torch.autograd.grad(functional.cross_entropy(expected_logits, y), embedding.weight)
    curriculum = dac.Curriculum(dac.PGD(model, 0.1, layer=embedding))
    with curriculum.perturb(tokens, y) as inputs:
        loss = functional.cross_entropy(model(inputs), y)
    torch.testing.assert_close(torch.autograd.grad(loss, embedding.weight), expected)
    assert not embedding._forward_hooks
    result = dac.evaluate(model, tokens, y, eps=0.1, layer=embedding)
    assert 0 < result.robust == (expected_logits.argmax(1) == y).sum() < 20


def test_misused_layer_is_refused(model, xy):
    def enter_block(network, layer):
        with dac.PGD(network, bounds=None, layer=layer).perturb(*xy):
            pass

    with pytest.raises(TypeError, match="perturb"):
        dac.Curriculum(dac.PGD(model, bounds=None, layer=model[0]))(*xy)
    with pytest.raises(ValueError, match="submodule"):
        enter_block(model, nn.Tanh())
    with pytest.raises(ValueError, match="was not called"):
        enter_block(model, model[0])
    with pytest.raises(ValueError, match="called twice"):
        enter_block(FunctionModule(model, lambda x: model(x) + model(x)), model[0])
