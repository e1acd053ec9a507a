"""Training losses, as pure functions of tensors. Each is the mean over labels other than -100."""

from torch import Tensor
from torch.nn import functional

from dac import losses
from dac._torch_utils.labels import IGNORED, align_labels, is_multi_hot, to_class_indices
from dac._torch_utils.norms import flatten_samples
from dac._torch_utils.outputs import extract_logits


def adversarial_ce(adversarial: Tensor, y: Tensor) -> Tensor:
    """Cross-entropy on the adversarial logits (Madry et al. 2018); binary for multi-hot `y`."""
    logits = extract_logits(adversarial)
    loss = _compute_cross_entropy(logits, y)
    if y.shape != logits.shape or logits.ndim < 2:
        return loss
    binary_loss = _compute_cross_entropy(logits.unsqueeze(1), y.float())
    return binary_loss.where(is_multi_hot(y), loss)


def trades(clean: Tensor, adversarial: Tensor, y: Tensor, *, beta: float = 6.0) -> Tensor:
    """`CE(clean) + beta * KL(clean || adversarial)` (Zhang et al. 2019)."""
    (log_clean, aligned), (log_adversarial, _) = (
        _log_softmax(clean, y),
        _log_softmax(adversarial, y),
    )
    divergence = _compute_kl_divergence(log_clean, log_adversarial)
    return adversarial_ce(clean, y) + beta * _average_labelled(divergence, aligned)


def mart(clean: Tensor, adversarial: Tensor, y: Tensor, *, beta: float = 6.0) -> Tensor:
    """`CE(adv) - log(1 - best wrong p_adv) + beta * KL * (1 - p_clean(y))` (Wang et al. 2020)."""
    (log_clean, aligned), (log_adversarial, _) = (
        _log_softmax(clean, y),
        _log_softmax(adversarial, y),
    )
    top_wrong_class = losses.split(log_adversarial, aligned)[1].argmax(1)
    log_not_top_wrong = losses.split(log_adversarial, top_wrong_class)[1].logsumexp(1)
    clean_error = 1 - losses.split(log_clean, aligned)[0].exp()
    weighted = _compute_kl_divergence(log_clean, log_adversarial) * clean_error
    return adversarial_ce(adversarial, y) + _average_labelled(
        beta * weighted - log_not_top_wrong, aligned
    )


def cosine_consistency(
    adversarial: Tensor,
    y: Tensor,
    clean_features: Tensor,
    adversarial_features: Tensor,
    *,
    beta: float = 1.0,
) -> Tensor:
    """DAC-LoRA's `CE(adv) + beta * (1 - cos(f(clean), f(adv)))`."""
    cosine_distance = 1 - functional.cosine_similarity(
        flatten_samples(clean_features).float(), flatten_samples(adversarial_features).float()
    )
    return adversarial_ce(adversarial, y) + beta * cosine_distance.mean()


def _compute_cross_entropy(logits: Tensor, y: Tensor) -> Tensor:
    logits, y = align_labels(logits, y)
    return _average_labelled(functional.cross_entropy(logits, y, reduction="none"), y)


def _average_labelled(values: Tensor, aligned: Tensor) -> Tensor:
    ignored = to_class_indices(aligned) == IGNORED
    return values.masked_fill(ignored, 0).sum() / (~ignored).sum().clamp(min=1)


def _log_softmax(output: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    logits, aligned = align_labels(extract_logits(output), y)
    return logits.log_softmax(1), aligned


def _compute_kl_divergence(log_p: Tensor, log_q: Tensor) -> Tensor:
    # In log space: a probability that underflows to zero would give a NaN gradient.
    return functional.kl_div(log_q, log_p, reduction="none", log_target=True).sum(1)
