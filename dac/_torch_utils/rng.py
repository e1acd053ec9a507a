"""Random numbers that leave the state of torch's global generators unchanged."""

import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor


def draw_seed() -> int:
    """Draw a seed from the global generator, advancing it as any random operation does."""
    return int(torch.randint(2**62, (), device="cpu"))


def derive_seed(*keys: int) -> int:
    """Hash `keys` with the global generator's state, without advancing it."""
    return hash((zlib.crc32(torch.get_rng_state().numpy().data), *keys)) % 2**62


@dataclass
class RandomSource:
    """A private generator. With no `seed`, it starts as a copy of the device's global one."""

    device: torch.device
    seed: int | None

    def uniform(self, like: Tensor, low: float = 0.0, high: float = 1.0) -> Tensor:
        noise = torch.empty_like(like, device=self._generator.device)
        return noise.uniform_(low, high, generator=self._generator).to(
            self.device, non_blocking=True
        )

    def normal(self, like: Tensor) -> Tensor:
        noise = torch.empty_like(like, device=self._generator.device)
        return noise.normal_(generator=self._generator).to(self.device, non_blocking=True)

    def integer(self, end: int) -> int:
        """An integer in `range(end)`, drawn on the host."""
        return self._host_generator.randrange(end)

    def get_state(self) -> list[Any]:
        """Return the state of both generators, as JSON data."""
        return [self._generator.get_state().tolist(), self._host_generator.getstate()]

    def set_state(self, state: list[Any]) -> None:
        device_state, (version, words, gaussian) = state
        self._generator.set_state(torch.tensor(device_state, dtype=torch.uint8, device="cpu"))
        self._host_generator.setstate((version, tuple(words), gaussian))

    @cached_property
    def _host_generator(self) -> random.Random:
        return random.Random(derive_seed() if self.seed is None else self.seed)

    @cached_property
    def _generator(self) -> torch.Generator:
        try:
            generator = torch.Generator(self.device)
        except RuntimeError:  # a backend without generators
            return torch.Generator().manual_seed(self.integer(2**62))
        if self.seed is not None:
            return generator.manual_seed(self.seed)
        if self.device.type == "cpu":
            return generator.set_state(torch.get_rng_state())
        return generator.set_state(torch.get_device_module(self.device).get_rng_state(self.device))


@contextmanager
def fork_rng(device: torch.device, *, seed: int | None = None) -> Iterator[None]:
    """Restore torch's global generators on exit, and seed them on entry if `seed` is given.

    It covers the CPU, and every accelerator if `device` is one or CUDA is in use. Other threads
    share these generators, so dac uses it only around third-party attack code.
    """
    device_type = "cuda" if device.type == "cpu" else device.type
    backend = torch.get_device_module(device_type)
    # Some attacks reseed every GPU, even when they run on the CPU.
    in_use = device.type != "cpu" or torch.cuda.is_initialized()
    devices = range(backend.device_count() if in_use else 0)
    with torch.random.fork_rng(devices, device_type=device_type):
        if seed is not None:
            torch.default_generator.manual_seed(seed)
            if in_use:
                getattr(backend, "manual_seed_all", backend.manual_seed)(seed)
        yield
