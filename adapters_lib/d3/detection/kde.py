"""The baseline detector: a Gaussian kernel density on one adapter's features."""

import torch
from torch import Tensor
lazy from sklearn.neighbors import KernelDensity

_FALSE_POSITIVE_RATE = 0.05


class KdeDetector:
    """Silverman's bandwidth, on features scaled to unit variance."""

    def __init__(self, references: Tensor) -> None:
        self._references = references.cpu().double()
        self._std = self._references.var(0).mean().sqrt().clamp(min=1e-9)
        self._references /= self._std
        self.bandwidth = KernelDensity(bandwidth="silverman").fit(self._references).bandwidth_
        # Each training image is left out of its own density, which it would otherwise dominate.
        leave_one_out = self._compute_log_kernels(self._references).fill_diagonal_(-torch.inf)
        self.threshold = float((-leave_one_out.logsumexp(1)).quantile(1 - _FALSE_POSITIVE_RATE))

    def compute_score(self, features: Tensor) -> Tensor:
        """Return the negative log-density, up to a constant."""
        return -self._compute_log_kernels(features.cpu().double() / self._std).logsumexp(1)

    def _compute_log_kernels(self, points: Tensor) -> Tensor:
        # scikit-learn's trees lose all precision in 512 dimensions, and are slow there.
        return -0.5 * torch.cdist(points, self._references).div(self.bandwidth).square()
