"""Tests on the fake accelerator. Run them in a process of their own: `pytest tests/accelerator`."""

import pytest

from tests.adapters_lib.conftest import (
    clip_options,
    d3_options,
    image_directory,
    session_directory,
    small_d3_options,
)
from tests.fake_accelerator import install_accelerator

# Fixtures.
__all__ = ["clip_options", "d3_options", "image_directory", "session_directory", "small_d3_options"]


@pytest.fixture(scope="session", autouse=True)
def device():
    return install_accelerator()
