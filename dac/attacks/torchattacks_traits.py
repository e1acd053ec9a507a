"""What dac needs to know about each torchattacks class."""

from dataclasses import dataclass

from dac._torch_utils.norms import NormName
from dac.losses import Loss, cross_entropy, margin


@dataclass(frozen=True)
class AttackTraits:
    """The attributes that hold a class's strength and eps, and its norm and scoring loss."""

    potency: str | None = "steps"
    eps_attribute: str | None = "eps"
    norm: NormName = "linf"  # unless the object has a `norm` of its own
    loss: Loss = cross_entropy


def _build_minimum_norm_traits(norm: NormName, potency: str | None = "steps") -> AttackTraits:
    return AttackTraits(potency, None, norm, margin)


# Classes that are missing here follow the conventions that `AttackTraits()` describes.
# Sparse attacks are scored in L1, the convex relaxation of L0.
TRAITS = {
    "PGDL2": AttackTraits(norm="l2"),
    "PGDRSL2": AttackTraits(norm="l2"),
    "PIFGSM": AttackTraits("num_iter_set", "max_epsilon"),
    "PIFGSMPP": AttackTraits("num_iter_set", "max_epsilon"),
    "SPSA": AttackTraits("nb_iter", loss=margin),
    "Square": AttackTraits("n_queries", loss=margin),
    "CW": _build_minimum_norm_traits("l2"),
    "DeepFool": _build_minimum_norm_traits("l2"),
    "FAB": _build_minimum_norm_traits("linf"),
    "EADEN": _build_minimum_norm_traits("l1", "max_iterations"),
    "EADL1": _build_minimum_norm_traits("l1", "max_iterations"),
    "SparseFool": _build_minimum_norm_traits("l1"),
    "OnePixel": _build_minimum_norm_traits("l1"),
    "Pixle": _build_minimum_norm_traits("l1", "restarts"),
    "JSMA": _build_minimum_norm_traits("l1", None),
}
NATIVE = ("PGD", "PGDL2", "BIM", "MIFGSM", "TPGD")
UNSUPPORTED = {
    "AutoAttack": "it is an ensemble with no strength to vary, and a weakened one. Train with "
    "torchattacks.APGD, and measure with dac.evaluate(..., suite='autoattack')",
    "MultiAttack": "it is an ensemble with no strength to vary. Pass its attacks one at a time",
    "LGV": "it attacks copies of the model, which training does not update. Pass its attack_class",
}
NEEDS_NON_NEGATIVE_LOGITS = {"CW", "EADEN", "EADL1", "UPGD"}
# These always call the model on the whole batch, in order. Others drop or repeat rows.
KEEPS_ROWS = {"CW", "EADEN", "EADL1", "EOTPGD", "FFGSM", "FGSM", "GN", "Jitter", "RFGSM", "UPGD"}
KEEPS_ROWS |= {"DIFGSM", "NIFGSM", "SINIFGSM", "TIFGSM", "VMIFGSM", "VNIFGSM", "PIFGSM", "PIFGSMPP"}
