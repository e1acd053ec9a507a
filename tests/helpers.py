import math
import re
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ORDERS = {"linf": float("inf"), "l2": 2, "l1": 1}
DUALS = {"linf": 1, "l2": 2, "l1": float("inf")}


def images(count, shape=(3, 8, 8)):
    """Drawn on the CPU, so that a seed gives the same images on every device."""
    return torch.rand(count, *shape).to(DEVICE)


def get_padded_size(row_count, batch_size):
    """An accelerator pads `row_count` rows to a whole, half, quarter or eighth of the batch."""
    sizes = (math.ceil(batch_size / divisor) for divisor in (8, 4, 2, 1))
    return row_count if DEVICE == "cpu" else next(size for size in sizes if size >= row_count)


def tiny_cnn(classes=5):
    """Smooth, so that rounding cannot flip a gradient, and centred, so that classes compete."""
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3, padding=1),
        nn.BatchNorm2d(4, momentum=1.0),
        nn.Tanh(),
        nn.Flatten(),
        nn.Dropout(0.2),
        nn.Linear(256, classes),
    ).to(DEVICE)
    model(images(64))
    return model.eval()


def linear(features=20, classes=2):
    return nn.Linear(features, classes).to(DEVICE)


def distance(a, b, norm="linf"):
    return (a.double() - b.double()).flatten(1).norm(ORDERS[norm], dim=1)


def gradient(model, x, y):
    x = x.clone().requires_grad_()
    loss = nn.functional.cross_entropy(model(x), y, reduction="sum")
    return torch.autograd.grad(loss, x)[0]


def advance_to_step(curriculum, step):
    for _ in range(step):
        curriculum.step()
    return curriculum


class Wrapped(nn.Module):
    """`after(model(before(x)))`."""

    def __init__(self, model, before=lambda x: x, after=lambda logits: logits):
        super().__init__()
        self.model, self.before, self.after = model, before, after

    def forward(self, x):
        return self.after(self.model(self.before(x)))


@contextmanager
def record_batch_sizes(model):
    """The batch size of each forward pass."""
    sizes = []
    with model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0]))):
        yield sizes


@contextmanager
def assert_state_unchanged(model):
    """Put `model` in a mixed state, and fail if the block changes any state."""
    model.train()
    first, second, *_ = model.parameters()
    first.grad = torch.ones_like(first)
    second.requires_grad_(False)
    next(m for m in model.modules() if isinstance(m, nn.Dropout)).eval()

    def snapshot():
        return {
            "modes": [module.training for module in model.modules()],
            "hooks": [len(module._forward_hooks) for module in model.modules()],
            "trainable": [p.requires_grad for p in model.parameters()],
            "grads": [p.grad if p.grad is None else p.grad.tolist() for p in model.parameters()],
            "weights and statistics": [value.tolist() for value in model.state_dict().values()],
            "seed": torch.initial_seed(),
            "torch": torch.get_rng_state().tolist(),
            "cuda": [state.tolist() for state in torch.cuda.get_rng_state_all()],
            "numpy": [np.random.get_state()[1].tolist(), np.random.get_state()[2]],
        }

    before = snapshot()
    yield
    assert [name for name, value in snapshot().items() if value != before[name]] == []


def make_linear_task(class_count=10, sample_count=100, shape=(3, 4, 4)):
    """A linear model, images that stay inside [0, 1] under attack, and the model's own labels."""
    head = linear(math.prod(shape), class_count)
    head.bias.data = -head.weight.detach().sum(1) / 2  # so that every class occurs
    model, x = nn.Sequential(nn.Flatten(), head).eval(), 0.1 + 0.8 * images(sample_count, shape)
    return model, x, model(x).argmax(1)


def find_robust_exactly(model, x, y, eps, norm="linf"):
    """Which samples a linear model classifies robustly. `eps` broadcasts over `x`."""
    logits, weight = model(x), model[1].weight
    eps = torch.as_tensor(eps).to(x).expand_as(x).flatten(1)[:, None]
    max_shift = ((weight[y, None] - weight) * eps).norm(DUALS[norm], dim=2)
    return (logits.gather(1, y[:, None]) - logits >= max_shift).all(1)


class FunctionModule(nn.Module):
    """Calls `function`, and holds `model` so that its state is frozen and restored."""

    def __init__(self, model, function):
        super().__init__()
        self.model, self.function = model, function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


def read_code_blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
