"""The attacker's budget: one norm with its eps, or the union of several, each with its own."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, model_validator

from adapters_lib.runner.options.base import Eps, Options

SMALL_IMAGE_SIZE = 64


def _unwrap_single(value: Any) -> Any:
    return value[0] if isinstance(value, list | tuple) and len(value) == 1 else value


Norm = Literal["linf", "l2", "l1"]
Norms = Annotated[Norm | tuple[Norm, ...], BeforeValidator(_unwrap_single)]
_TestNorm = Literal["linf", "l2", "l1", "patch"]
TestNorms = Annotated[_TestNorm | tuple[_TestNorm, ...], BeforeValidator(_unwrap_single)]
Radii = Annotated[Eps | tuple[Eps, ...], BeforeValidator(_unwrap_single)]


def get_default_eps(image_size: int) -> float:
    """Return the usual L-infinity budget: CIFAR-10's for small images, and else ImageNet's."""
    return (8 if image_size <= SMALL_IMAGE_SIZE else 4) / 255


def check_budget(eps: Any, norm: Any) -> None:
    """Raise ValueError unless `eps`, which is None if left out, fits `norm`. It needs no torch."""
    norms, radii = (value if isinstance(value, tuple) else (value,) for value in (norm, eps))
    if norms != ("linf",) and (eps is None or len(radii) != len(norms)):
        raise ValueError(
            f"--norm {' '.join(norms)} requires --eps, with one value for each norm. At 32 px, "
            "usual ones are 8/255 for linf, 0.5 for l2, 12 for l1 and a side of 5 for patch."
        )
    for name, radius in zip(norms, radii, strict=True):
        if radius is not None and (radius < 0 or (name == "linf" and radius >= 1)):
            raise ValueError(
                f"eps={radius:g} does not fit pixels from 0 to 1. For {abs(radius):g} grey levels "
                f"of 255, pass {abs(radius):g}/255."
            )


class BudgetOptions(Options):
    norm: Norms = "linf"
    """The norm of eps. With several, each image trains on the attack that raises its loss most."""
    eps: Radii | None = None
    """The budget in each norm, for pixels from 0 to 1. By default 8/255, or 4/255 over 64 px."""

    @model_validator(mode="after")
    def _check_budget(self) -> Self:
        check_budget(self.eps if "eps" in self.model_fields_set else None, self.norm)
        return self
