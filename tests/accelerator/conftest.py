"""Tests on the fake accelerator. Run them in a process of their own: `pytest tests/accelerator`."""

import pytest

from tests.adapters_lib.conftest import clip_options, d3_options, image_directory, session_directory
from tests.fake_accelerator import install_accelerator

__all__ = ["clip_options", "d3_options", "image_directory", "session_directory"]  # fixtures


@pytest.fixture(scope="session", autouse=True)
def device():
    return install_accelerator()
