"""Models with unusual outputs or state, and what an attack must leave unchanged."""

import copy
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torchattacks
from torch import nn

import dac
from tests.helpers import (
    DEVICE,
    Wrapped,
    assert_state_unchanged,
    distance,
    find_robust_exactly,
    images,
    make_linear_task,
)

EPS = 0.01
CALLS = {
    "PGD": lambda model, x, y: dac.PGD(model, EPS)(x, y),
    "CW": lambda model, x, y: dac.Curriculum(torchattacks.CW(model, steps=3), 9)(x, y),
    "APGD": lambda model, x, y: dac.Curriculum(torchattacks.APGD(model, steps=3), 9)(x, y),
    "evaluate": lambda model, x, y: dac.evaluate(model, x, y, eps=EPS, suite="pgd20"),
}
any_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@any_call
@pytest.mark.parametrize(
    ("after", "message"),
    [
        (lambda z: z.softmax(1), "softmax"),
        (lambda z: (300 * z).softmax(1), "softmax"),
        (lambda z: (z.softmax(1) + (2 * z).softmax(1)) / 2, "softmax"),
        (lambda z: z.diff().sigmoid().squeeze(1), "sigmoid"),
        (torch.sigmoid, "sigmoid"),
        (lambda z: (z.sigmoid() + (2 * z).sigmoid()) / 2, "sigmoid"),
        (lambda z: (1000 * z).softmax(1).log(), "softmax"),
    ],
)
def test_probabilities_are_rejected(call, after, message):
    model, x, y = make_linear_task(class_count=2)
    with pytest.raises(ValueError, match=f"{message} probabilities, not logits"):
        call(Wrapped(model, after=after), x, y)


@any_call
def test_tuple_with_features_first_is_rejected(model, xy, call):
    with pytest.raises(ValueError, match="tuple of outputs"):
        call(Wrapped(model[:-1], after=lambda features: (features, model[-1](features))), *xy)


@pytest.mark.parametrize(
    "after",
    [
        lambda z: z.log_softmax(1),
        lambda z: z.softmax(1).log(),
        lambda z: (z.sum(), z),
        lambda z: (z.argmax(1), z),
        lambda z: (z, z.softmax(1)),
    ],
)
def test_logits_are_found_in_other_outputs(after):
    model, x, y = make_linear_task(sample_count=30)
    result = dac.evaluate(Wrapped(model, after=after), x, y, eps=EPS)
    assert result.robust == find_robust_exactly(model, x, y, EPS).sum()


class Observer(nn.Module):
    """Writes its buffers in eval mode: in place, through `.data` and by assignment."""

    def __init__(self):
        super().__init__()
        for name in ("in_place", "through_data", "assigned"):
            self.register_buffer(name, torch.zeros(()))

    def forward(self, x):
        self.in_place += 1
        self.through_data.data.add_(1)
        self.assigned = self.assigned + 1
        return x


@any_call
def test_buffers_are_unchanged(model, xy, call):
    observed = nn.Sequential(Observer().to(DEVICE), model)
    before = copy.deepcopy(observed.state_dict())
    call(observed, *xy)
    torch.testing.assert_close(observed.state_dict(), before, rtol=0, atol=0)


def test_frozen_calls_a_modules_own_train_method():
    class Cached(nn.Sequential):
        """Caches in eval mode until `train()`, as LeViT's attention does."""

        cache = None

        def train(self, mode=True):
            self.cache = None if mode else self[0].weight.clone()
            return super().train(mode)

    model = Cached(nn.Linear(2, 2), nn.Dropout().eval())
    for _ in range(2):
        nn.init.normal_(model[0].weight)
        with dac.frozen(model):
            assert torch.equal(model.cache, model[0].weight)
        assert (model.cache, [m.training for m in model.modules()]) == (None, [True, True, False])


def test_attack_between_forward_and_backward_keeps_the_graph_valid(model, xy):
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("scale", torch.tensor(2.0))

        def forward(self, logits):
            return logits * self.scale

    scaled = nn.Sequential(model, Scaled().to(DEVICE))
    clean = scaled(xy[0])
    dac.objectives.trades(clean, scaled(dac.PGD(scaled)(*xy)), xy[1]).backward()
    assert model[0].weight.grad.any()


@pytest.mark.parametrize(
    "layer",
    [nn.BatchNorm2d(3, track_running_stats=False), Wrapped(nn.Identity(), lambda x: x - x.mean(0))],
)
def test_evaluate_rejects_a_model_that_depends_on_the_batch(model, xy, layer):
    with pytest.raises(ValueError, match="depends on the rest of the batch"):
        dac.evaluate(nn.Sequential(layer.to(DEVICE), model), *xy, eps=EPS)


def test_shrinking_a_batch_with_batch_statistics_warns(model, xy):
    layer = nn.BatchNorm2d(3, track_running_stats=False).to(DEVICE)
    attack = dac.PGD(nn.Sequential(layer, model))
    with pytest.warns(UserWarning, match="track_running_stats=False"):
        dac.Curriculum(attack, 9, criterion=lambda batch: (batch.indices % 2).float())(*xy)


@any_call
def test_model_built_under_inference_mode_is_named(call):
    with torch.inference_mode():
        model, x, y = make_linear_task()
    with pytest.raises(ValueError, match="inference_mode"):
        call(model, x, y)


@any_call
def test_lazy_layers_work_on_the_first_call(xy, call):
    layers = nn.LazyConv2d(4, 3), nn.LazyBatchNorm2d(), nn.Flatten(), nn.LazyLinear(5)
    model = nn.Sequential(*layers).to(DEVICE)
    call(model, *xy)
    assert model.training
    assert all(p.requires_grad and p.grad is None for p in model.parameters())
    assert model(xy[0]).shape == (16, 5)


def test_two_threads_on_one_model_get_the_same_result_and_restore_it(model, xy):
    def count_robust(_):
        return dac.evaluate(model, *xy, eps=0.005, suite="pgd20").robust

    expected = count_robust(None)
    with assert_state_unchanged(model), ThreadPoolExecutor(2) as pool:
        assert set(pool.map(count_robust, range(12))) == {expected}
    assert 0 < expected < 16


def test_scopes_of_two_threads_restore_buffers_in_either_order():
    model = Observer()
    for first_to_exit in (0, 1):
        scopes = []
        with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
            for pool in (first, second):
                scopes.append(scope := pool.submit(dac.frozen, model).result())
                scope.__enter__()
                model(None)
            scopes.pop(first_to_exit).__exit__()
            assert not model.training
            scopes.pop().__exit__()
        assert model.training
        assert not any(model.buffers())


def test_background_evaluation_does_not_repeat_the_main_threads_draws(model, xy):
    thread = threading.Thread(target=lambda: dac.evaluate(model, *xy, eps=0.005))
    thread.start()
    draws = []
    while thread.is_alive() or len(draws) < 10:
        draws.append(torch.rand(2).tolist())
        thread.join(0.002)
    assert len({tuple(draw) for draw in draws}) == len(draws)


@pytest.mark.parametrize("make", [dac.PGD, torchattacks.FGSM])
def test_interrupt_at_any_line_restores_the_model(make):
    model = nn.Sequential(Observer(), nn.Flatten(), nn.Dropout(), nn.Linear(4, 2)).to(DEVICE)
    x, y, attack = images(2, (1, 2, 2)), torch.zeros(2), make(model)
    attack.steps = 1
    curriculum = dac.Curriculum(attack, schedule=dac.schedules.constant(0))
    curriculum(x, y)
    for interrupted_line in range(1, 10_000):
        line_count = 0

        def trace(frame, event, argument):
            nonlocal line_count
            if not frame.f_code.co_filename.endswith(("freezing.py", "runner.py")):
                return None
            line_count += 1
            if line_count == interrupted_line:  # noqa: B023
                raise KeyboardInterrupt
            return trace

        previous = sys.gettrace()
        with torch.enable_grad():
            try:
                sys.settrace(trace)
                curriculum(x, y)
                if line_count < interrupted_line:  # a finaliser swallows an interrupt
                    break
            except KeyboardInterrupt:
                assert all(m.training and not m._forward_hooks for m in model.modules())
                assert all(parameter.requires_grad for parameter in model.parameters())
                assert not any(buffer.any() for buffer in model.buffers())
            finally:
                sys.settrace(previous)
    assert interrupted_line > 100


@pytest.mark.parametrize("scope", [torch.enable_grad, torch.no_grad])
def test_new_attacks_draw_different_starts_that_manual_seed_reproduces(model, xy, scope):
    def attack_twice():
        torch.manual_seed(3)
        with scope():
            return [dac.PGD(model, steps=1, alpha=0.001)(*xy) for _ in range(2)]

    first, second = attack_twice()
    assert not torch.equal(first, second)
    torch.testing.assert_close(attack_twice(), [first, second], rtol=0, atol=0)


def test_restarts_keep_each_samples_highest_loss():
    """The loss has a local maximum at each end of the ball, and the upper one is higher."""
    x = torch.full((400, 1), 0.5, device=DEVICE)

    def reach_better_end(restarts):
        loss = lambda z, y: (z[:, 0] - 0.49).square()  # noqa: E731
        attack = dac.PGD(nn.Identity(), 0.1, steps=3, restarts=restarts, loss=loss)
        adversarial = attack(x, torch.zeros(400))
        assert distance(adversarial, x).max() <= 0.1 + 1e-6
        return (adversarial > 0.5).float().mean().item()

    # One start lands on the better side with probability 0.55.
    assert reach_better_end(1) == pytest.approx(0.55, abs=0.08)
    assert reach_better_end(3) == pytest.approx(1 - 0.45**3, abs=0.05)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_curriculum_copied_apart_from_its_model_is_rejected(model, xy, clone):
    def train(model, curriculum):
        optimizer = torch.optim.SGD(model.parameters(), 0.0)
        for _ in range(4):
            nn.functional.cross_entropy(model(curriculum(*xy)), xy[1]).backward()
            optimizer.step()
            optimizer.zero_grad()
            curriculum.step()

    curriculum = dac.Curriculum(dac.PGD(model), 9)
    train(*clone((model, curriculum)))
    with pytest.raises(ValueError, match=r"stale copy.*state_dict"):
        train(model, clone(curriculum))


@pytest.mark.parametrize("train_mode", [False, True])
@pytest.mark.parametrize("wrap", [lambda attack: dac.Curriculum(attack, 50), lambda attack: attack])
def test_validation_calls_do_not_change_training(model, xy, wrap, train_mode):
    def train(validate):
        torch.manual_seed(1)
        attack, results = wrap(dac.PGD(model, 0.1)), []
        for _ in range(6):
            model.train(train_mode)
            results.append(attack(*xy) + torch.rand(1).item())
            getattr(attack, "step", lambda: None)()
            if validate:
                with torch.set_grad_enabled(train_mode and len(results) > 3):
                    model.eval()
                    attack(1 - xy[0][:5], xy[1][:5])
        return results, getattr(attack, "state_dict", dict)() | {"calls": None}

    (plain, plain_state), (validated, validated_state) = train(False), train(True)
    torch.testing.assert_close(validated, plain, rtol=0, atol=0)
    assert validated_state == plain_state


@pytest.mark.slow
def test_gradient_checkpointing_stays_on_during_an_attack():
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.ViTConfig(image_size=32, patch_size=4, num_hidden_layers=4, **sizes)
    model = transformers.ViTForImageClassification(config).to(DEVICE).train()
    x, y = images(4, (3, 32, 32)), torch.zeros(4)

    def attack():
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: saved.append(t.nbytes) or t, lambda t: t
        ):
            return dac.PGD(model, steps=1, random_start=False)(x, y), sum(saved)

    expected, plain_bytes = attack()
    model._set_gradient_checkpointing()
    adversarial, checkpointed_bytes = attack()
    torch.testing.assert_close(adversarial, expected)
    assert checkpointed_bytes < plain_bytes / 3


class ConvolutionalNet(nn.Module):
    def __init__(self, flatten):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.Tanh(), nn.Conv2d(4, 4, 3, 2))
        self.head, self.flatten, self.channel_strides = nn.Linear(36, 3), flatten, []

    def forward(self, x):
        logits = self.head(self.flatten(self.features(x)))
        self.channel_strides.append(x.stride(1))
        return logits


@pytest.mark.parametrize(
    ("flatten", "channel_stride"), [(nn.Flatten(), 1), (lambda z: z.view(len(z), -1), 256)]
)
def test_memory_format_is_channels_last_where_the_model_accepts_it(flatten, channel_stride):
    model = ConvolutionalNet(flatten).cpu()
    x, y = torch.rand(8, 3, 16, 16, device="cpu"), torch.arange(8, device="cpu") % 3
    adversarial = dac.PGD(model, 0.03, steps=3, alpha=0.01, random_start=False)(x, y)
    assert model.channel_strides == [channel_stride] * 3
    assert adversarial.is_contiguous()
    expected = torchattacks.PGD(model, 0.03, 0.01, steps=3, random_start=False)(x, y)
    torch.testing.assert_close(adversarial, expected)
