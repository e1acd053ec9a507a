"""Deciding from the images whether flips and TrivialAugment preserve their labels.

Both tests use convolutional features with fixed random weights, so they need no model. A
flip changes half of the samples and can merge two classes, so it requires evidence that it is safe.
Each operation of TrivialAugment changes one sample in 14, so it is on unless it is shown unsafe.
"""

import torch
from torch import Tensor
from torch.nn import functional
lazy from torchvision.transforms.v2 import functional as transforms

from adapters_lib.runner.data.split import Split
from adapters_lib.runner.data.transforms import ImageTransform

_IMAGE_SIZE = 32
_CHANNEL_COUNTS = 32, 48, 64
_MAX_COMPONENTS = 128
_QUANTILES = 0.02, 0.1, 0.25, 0.5, 0.75, 0.9, 0.98
_MAX_AUGMENT_SAMPLES, _MAX_CLASS_SAMPLES = 1024, 128
_MIN_FLIP_CLASS_SAMPLES = 100  # with 64, the test can miss a small mirrored object in a photo
_CLASSES_PER_CHUNK = 32  # bounds the memory of the flip test
_MAX_MIRROR_FRACTION = 0.3  # of the separation between classes, that may depend on direction
_MIN_RETAINED_FRACTION = 0.4  # of it, under TrivialAugment, plus one class's part
_MAX_COLOUR_FRACTION = 0.8  # of it, that colour histograms alone may give
# In standard errors.
_MIN_SEPARATION, _MIN_MIRROR_EVIDENCE, _MAX_ASYMMETRY, _MAX_PAIR_LOSS = 2.5, 1.5, 4.0, 4.5


def is_flip_safe(split: Split) -> bool:
    """Whether every class has enough images to test, and is distributed like its mirror image."""
    sample = split.select_distinct().sample_per_class(_MAX_CLASS_SAMPLES, seed=0)[0]
    if sample.labels.bincount().min() < _MIN_FLIP_CLASS_SAMPLES:
        return False
    chunks = sample.labels // _CLASSES_PER_CHUNK
    return not any(
        _has_asymmetric_class(extract(x) - extract(x.flip(3)), y)
        for x, y in (_load_images(sample[chunks == index]) for index in chunks.unique())
        for extract in (_extract_features, _extract_local_features)
    )


def is_trivial_augment_safe(split: Split) -> bool:
    """Return False if classes differ mainly in colour, brightness, contrast or orientation."""
    per_class = min(_MAX_CLASS_SAMPLES, max(4, _MAX_AUGMENT_SAMPLES // len(split.labels.unique())))
    sample = split.select_distinct().sample_per_class(per_class, seed=0)[0]
    sample = sample[sample.labels.bincount()[sample.labels] > 1]
    if (class_count := len(sample.labels.unique())) < 2:
        return False
    x, y = _load_images(sample)
    features = _extract_features(x)
    if _depends_on_direction(features, _extract_features(x.flip(3)), y):
        return False
    before, errors = _measure(_whiten_features(features), y)
    histograms = x.flatten(2).quantile(torch.tensor(_QUANTILES), 2).transpose(0, 1).flatten(1)
    if _measure(_whiten_features(histograms), y)[0].sum() > _MAX_COLOUR_FRACTION * before.sum():
        return False
    min_total = (_MIN_RETAINED_FRACTION + 1 / class_count) * before.sum()
    for extract_invariant in (_extract_without_colour, _extract_without_rotation):
        after = _measure(_whiten_features(extract_invariant(x)), y)[0]
        pair_losses = (before / 3 - after.clamp(min=0)) / errors  # below a third of the distance
        if after.sum() < min_total or pair_losses.max() > _MAX_PAIR_LOSS:
            return False
    return True


def _has_asymmetric_class(differences: Tensor, y: Tensor) -> bool:
    """Whether the `differences` of features from their mirror image's align within any class.

    In a symmetric class their signs are random, so the cosines between images sum to about zero.
    """
    # With their negatives they have mean zero, so whitening does not move the origin.
    whitened = _whiten_features(torch.cat([differences, -differences]), len(y))[: len(y)]
    by_class = (functional.normalize(whitened[y == label]) for label in y.unique())
    cosines = ((directions @ directions.T).triu(1) for directions in by_class)
    return any(values.sum() > _MAX_ASYMMETRY * values.norm() for values in cosines)


def _depends_on_direction(features: Tensor, mirrored: Tensor, y: Tensor) -> bool:
    """Whether much of what separates the classes is their direction, or nothing else is evident."""
    original, flipped = _whiten_features(torch.cat([features, mirrored]), len(y)).chunk(2)
    symmetric, antisymmetric = (_measure(original + sign * flipped, y) for sign in (1, -1))
    total = symmetric[0].sum() + antisymmetric[0].sum()
    return _compute_z_score(
        *_measure(_whiten_features(features + mirrored), y)
    ) < _MIN_SEPARATION or (
        _compute_z_score(*antisymmetric) > _MIN_MIRROR_EVIDENCE
        and bool(antisymmetric[0].sum() > _MAX_MIRROR_FRACTION * total)
    )


def _compute_z_score(distances: Tensor, errors: Tensor) -> float:
    """Return the significance of the mean distance between classes."""
    return float(distances.sum() / len(distances) / (len(distances) - 1) ** 0.5 / errors.mean())


def _load_images(sample: Split) -> tuple[Tensor, Tensor]:
    """Return images in [-1, 1], and labels renumbered from zero."""
    x, y = sample.load_tensors(transform=ImageTransform(_IMAGE_SIZE, squash=True))
    return 2 * x - 1, y.unique(return_inverse=True)[1]


def _extract_features(images: Tensor) -> Tensor:
    generator, layers, input_count = torch.Generator().manual_seed(0), [], 3
    for count in _CHANNEL_COUNTS:
        weight = torch.randn(count, input_count, 3, 3, generator=generator)
        is_edge_filter = (torch.arange(count) % 4 > 0).view(-1, 1, 1, 1)
        weight -= weight.mean((2, 3), keepdim=True) * is_edge_filter
        layers.append(weight / weight[0].numel() ** 0.5)
        input_count = count

    def extract_chunk(x: Tensor) -> Tensor:
        x, means = x.contiguous(memory_format=torch.channels_last), []
        for weight in layers:
            x = functional.conv2d(functional.pad(x, [1] * 4, mode="replicate"), weight)
            x = functional.avg_pool2d(x.relu_(), 2)
            means.append(x.mean((2, 3)))
        return torch.cat([*means, functional.adaptive_avg_pool2d(x[:, :32], 2).flatten(1)], 1)

    return torch.cat([extract_chunk(chunk) for chunk in images.split(64)]).sqrt()


def _extract_local_features(images: Tensor) -> Tensor:
    """Return each filter's maximum over all positions, which keeps a small object in a photo."""
    weight = torch.randn(_MAX_COMPONENTS, 1, 7, 7, generator=torch.Generator().manual_seed(0))
    weight -= weight.mean((2, 3), keepdim=True)
    chunks = images.mean(1, keepdim=True).split(16)
    return torch.cat([functional.conv2d(chunk, weight).amax((2, 3)) for chunk in chunks])


def _extract_without_colour(x: Tensor) -> Tensor:
    grey = transforms.rgb_to_grayscale(x, 3)
    deviation, mean = torch.std_mean(grey, (1, 2, 3), keepdim=True)
    grey = 0.4 * (grey - mean) / (deviation + 0.01)
    return _extract_features(grey) + _extract_features(-grey)  # solarising inverts


def _extract_without_rotation(x: Tensor) -> Tensor:
    x, offsets = x.clone(), torch.arange(_IMAGE_SIZE) - (_IMAGE_SIZE - 1) / 2
    x[::2] = transforms.rotate(x[::2], 45, transforms.InterpolationMode.BILINEAR)
    x.masked_fill_(offsets[:, None].hypot(offsets) > _IMAGE_SIZE / 2 - 1, 0)
    return torch.stack([_extract_features(x.rot90(turns, (2, 3))) for turns in range(4)]).sum(0)


def _whiten_features(features: Tensor, image_count: int = 0) -> Tensor:
    """Return the leading principal components, at unit variance. Labels play no part."""
    features = (features - features.mean(0)) / (features.std(0) + 1e-3)
    variances, directions = torch.linalg.eigh(features.T.cov().double())
    count = min(_MAX_COMPONENTS, max(4, (image_count or len(features)) // 4))
    whitened: Tensor = features.double() @ (directions / (variances + 1e-3).sqrt())[:, -count:]
    return whitened


def _measure(features: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Return unbiased squared distances between class means, and their standard errors: C x C."""
    membership = functional.one_hot(y).T.double()
    counts = membership.sum(1)
    means = membership @ features / counts[:, None]
    variances = membership @ (features - means[y]).square().sum(1) / (counts - 1) / counts
    bias = variances[:, None] + variances
    values = (torch.cdist(means, means).square() - bias).fill_diagonal_(0)
    return values, bias * (2 / features.shape[1]) ** 0.5 + 1e-9
