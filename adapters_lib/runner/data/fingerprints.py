"""One fingerprint of a decoded, upright image, which finds re-encoded and resized copies.

A fingerprint is a hash of the pixels, followed by the short side and a thumbnail in base64. Runs of
formats 1 and 2 store only a hash, which matches exact copies.
"""

import base64
import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional
lazy from scipy import sparse, spatial

HASH_LENGTH = 16
_RECORD = np.dtype([("side", ">u2"), ("grey", "u1", 8 * 8), ("colour", "u1", 2 * 2 * 3)])
_NEIGHBOUR_COUNT, _MAX_NEIGHBOUR_RATIO = 16, 0.3


def compute_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:HASH_LENGTH]


def compute_fingerprints(pixels: Any) -> list[str]:
    """`pixels` is an N x H x W x 3 uint8 array. Lossy formats subsample colour."""
    images = torch.from_numpy(pixels).permute(0, 3, 1, 2)
    small = functional.interpolate(images, 8, mode="lanczos", antialias=True).float()
    records = np.zeros(len(pixels), _RECORD)
    records["side"] = min(pixels.shape[1:3])
    records["grey"] = (torch.tensor([0.299, 0.587, 0.114]) @ small.flatten(2)).round()
    records["colour"] = functional.avg_pool2d(small, 4).flatten(1).round()
    return [
        compute_hash(str(image.shape).encode() + image.tobytes())
        + base64.b64encode(record).decode()
        for image, record in zip(pixels, records, strict=True)
    ]


def group_copies(fingerprints: Sequence[str]) -> torch.Tensor:
    """Return an integer for each fingerprint, which is equal for copies of one image."""
    # Sorting puts a hash with a thumbnail after the same hash without one.
    records = {text[:HASH_LENGTH]: text[HASH_LENGTH:] for text in sorted(fingerprints)}
    content = b"".join(base64.b64decode(r).ljust(_RECORD.itemsize, b"\0") for r in records.values())
    pairs = _find_close_pairs(np.frombuffer(content, _RECORD))
    graph = sparse.coo_array((np.ones(len(pairs[0])), pairs), shape=(len(records),) * 2)
    groups = dict(zip(records, sparse.csgraph.connected_components(graph)[1].tolist(), strict=True))
    return torch.tensor([groups[text[:HASH_LENGTH]] for text in fingerprints])


def _find_close_pairs(records: Any) -> tuple[Any, Any]:
    """Return the two indices of each pair of thumbnails that differ only by encoding errors."""
    sides, contrast = records["side"].astype(float), records["grey"].std(1)
    indices = np.flatnonzero(contrast > 0.5)  # a flat image has no structure that identifies it
    if not len(indices):
        return indices, indices
    points = np.hstack([records["grey"], records["colour"]]).astype(float)
    # Distances become root mean squares. A k-d tree is many times faster along principal axes.
    points = points @ np.linalg.eigh(points.T @ points).eigenvectors / points.shape[1] ** 0.5
    tree = spatial.KDTree(points)
    bounds = _compute_tolerance(contrast, sides[indices].min(), np.ptp(sides[indices]) > 0)
    distances = tree.query(points[indices], 2, distance_upper_bound=bounds.max())[0]
    indices = indices[distances[:, 1] <= bounds[indices]]
    distances, neighbours = tree.query(points[indices], _NEIGHBOUR_COUNT + 1)
    own, other = sides[indices, None], sides.take(neighbours, mode="clip")
    limits = _compute_tolerance(contrast[indices, None], np.minimum(own, other), own != other)
    # Where many images look alike, a copy must be much closer than they are.
    rows, columns = np.nonzero(
        distances <= limits.clip(max=_MAX_NEIGHBOUR_RATIO * distances[:, -1:])
    )
    return indices[rows], neighbours[rows, columns]


def _compute_tolerance(contrast: Any, side: Any, is_resized: Any) -> Any:
    """Return the distance between thumbnails, of 255, that copies stay within.

    The errors of compression and of resampling average out as the smaller image's `side` grows.
    Unrelated images differ by more than their `contrast`, which is the standard deviation.
    """
    side = np.maximum(side, 8)
    return np.minimum(
        1.2 + 500 / side**2 + is_resized * contrast * (0.02 + 1.5 / side), 0.7 * contrast
    )
