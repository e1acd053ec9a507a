"""Random augmentation of a whole batch, on its device and with no host sync.

Each image's parameters are computed on the host from its own row of uniform random numbers, so the
result does not depend on the other images in the batch.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional
lazy from torchvision.transforms.v2 import functional as colour

from adapters_lib.runner.data.prefetch import move_tensor
from adapters_lib.runner.data.transforms import ImageTransform

_CROP_ATTEMPTS = 10
# A flip, a shift's two offsets, an operation and its strength, and a crop's position and attempts.
_DRAW_COUNTS = 1, 2, 2, 2 + 2 * _CROP_ATTEMPTS
DRAW_COUNT = sum(_DRAW_COUNTS)
_MAX_ASPECT_RATIO = 4 / 3
_FILL = 128 / 255

# torchvision's TrivialAugmentWide: (images, N x 1 x 1 x 1 strengths from -1 to 1) -> images
_OPERATIONS: tuple[Callable[[Tensor, Tensor], Tensor], ...] = (
    lambda x, s: x,
    lambda x, s: _warp_images(x, 1, 0.99 * s, 0.99 * s, 0, 1, 0),
    lambda x, s: _warp_images(x, 1, 0, 0, 0.99 * s, 1, 0.99 * s),
    lambda x, s: _warp_images(x, 1, 0, -2 * (32 * s).trunc() / x.shape[3], 0, 1, 0),
    lambda x, s: _warp_images(x, 1, 0, 0, 0, 1, -2 * (32 * s).trunc() / x.shape[2]),
    lambda x, s: _warp_images(x, (a := 0.75 * math.pi * s).cos(), -a.sin(), 0, a.sin(), a.cos(), 0),
    lambda x, s: x * (1 + 0.99 * s),
    lambda x, s: x + 0.99 * s * (x - colour.rgb_to_grayscale(x)),
    lambda x, s: x + 0.99 * s * (x - colour.rgb_to_grayscale(x).mean((2, 3), keepdim=True)),
    lambda x, s: (
        x
        + 0.99
        * s
        * 9
        / 13
        * functional.pad(x[..., 1:-1, 1:-1] - functional.avg_pool2d(x, 3, 1), [1] * 4)
    ),
    lambda x, s: (255 * x).round() // (step := 2 ** (6 * s.abs()).round()) * step / 255,
    lambda x, s: torch.where(x >= 1 - s.abs(), 1 - x, x),
    lambda x, s: colour.autocontrast(x),
    lambda x, s: colour.equalize(x),
)


def augment_batch(x: Tensor, transform: ImageTransform, draws: Tensor, sizes: Tensor) -> Tensor:
    """Apply the random parts of `transform` to images in [0, 1].

    Args:
        x: The images as `transform.get_stored_form` gives them.
        draws: `DRAW_COUNT` uniform random numbers for each image, on the CPU.
        sizes: The (height, width) of each image in its source, on the CPU.
    """
    flips, shifts, operations, crops = draws.split(_DRAW_COUNTS, 1)
    if transform.crop < 1:
        boxes = move_tensor(sample_boxes(sizes, transform.crop, crops), x.device)
        x = resize_boxes(x, boxes, transform.size)
    if transform.augment:
        x = _apply_trivial_augment(x, *operations.T)
    if transform.flip:
        x = torch.where(move_tensor(flips < 0.5, x.device).view(-1, 1, 1, 1), x.flip(3), x)
    if shift := transform.shift:
        tops, lefts = move_tensor((shifts * (2 * shift + 1)).long(), x.device).T
        padded = functional.pad(x, [shift] * 4, mode="reflect")
        windows = padded.unfold(2, transform.size, 1).unfold(3, transform.size, 1)
        x = windows[torch.arange(len(x), device=x.device), :, tops, lefts]
    return x.contiguous()


def sample_boxes(sizes: Tensor, min_area: float, draws: Tensor) -> Tensor:
    """Return `RandomResizedCrop`'s (top, left, height, width), as fractions of the sides."""
    positions, areas, ratios = draws.split([2, _CROP_ATTEMPTS, _CROP_ATTEMPTS], 1)
    areas, aspects = min_area + (1 - min_area) * areas, sizes[:, 1:] / sizes[:, :1]
    ratios = _MAX_ASPECT_RATIO ** (2 * ratios - 1) / aspects
    attempts = torch.stack([areas / ratios, areas * ratios], 2).sqrt()
    fits = (attempts <= 1).all(2)
    # If no attempt fits, the crop is the largest central one of an allowed aspect ratio.
    largest = (_MAX_ASPECT_RATIO * torch.cat([aspects, 1 / aspects], 1)).clamp(max=1)
    first_fit, has_fit = attempts[range(len(fits)), fits.byte().argmax(1)], fits.any(1, True)
    extents = torch.where(has_fit, first_fit, largest)
    return torch.cat([torch.where(has_fit, positions, 0.5) * (1 - extents), extents], 1)


def resize_boxes(x: Tensor, boxes: Tensor, size: int) -> Tensor:
    """Resize one box of each square image with Pillow's antialiased bicubic filter.

    The filter is separable, so this is two matrix products. `grid_sample` would not antialias.
    """
    starts, extents = (boxes * x.shape[3])[..., None, None].chunk(2, 1)
    inputs, outputs = (torch.arange(count, device=x.device) + 0.5 for count in (x.shape[3], size))
    centres = starts + outputs[:, None] * extents / size
    d = ((inputs - centres) / (extents / size).clamp(min=1)).abs_().clamp_(max=2)
    weights = torch.where(d < 1, (1.5 * d - 2.5) * d * d + 1, -0.5 * (d - 1) * (d - 2).square())
    rows, columns = (weights / weights.sum(3, keepdim=True)).chunk(2, 1)
    return (rows @ x @ columns.mT).clamp_(0, 1)


def _apply_trivial_augment(x: Tensor, choices: Tensor, strengths: Tensor) -> Tensor:
    """Sort the images by operation, so that each operation runs once, on its own images."""
    choices, order = (choices * len(_OPERATIONS)).long().sort()
    counts, indices = choices.bincount().tolist(), move_tensor(order, x.device)
    strengths = move_tensor(2 * strengths[order] - 1, x.device).view(-1, 1, 1, 1)
    groups = zip(_OPERATIONS, x[indices].split(counts), strengths.split(counts), strict=False)
    augmented = torch.cat([operation(images, s) for operation, images, s in groups if len(s)])
    return augmented[indices.argsort()].clamp_(0, 1)


def _warp_images(x: Tensor, *matrix: Tensor | float) -> Tensor:
    """`matrix` is 2 x 3, row by row, and maps output coordinates in [-1, 1] to input ones."""
    theta = torch.cat([x.new_zeros(len(x), 1, 1, 1) + value for value in matrix], 1).view(-1, 2, 3)
    columns, rows = ((torch.arange(n, device=x.device) * 2 + 1) / n - 1 for n in x.shape[:1:-1])
    # As `affine_grid`, which copies a constant from the host.
    a, b, offset = theta[:, None, None].unbind(4)
    grid = a * columns[:, None] + b * rows[:, None, None] + offset
    return functional.grid_sample(x - _FILL, grid, align_corners=False) + _FILL
