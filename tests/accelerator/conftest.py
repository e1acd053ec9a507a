"""Tests on the fake accelerator. Run them in a process of their own: `pytest tests/accelerator`."""

import pytest

from tests.adapters_lib.conftest import (  # noqa: F401 (fixtures)
    clip_options,
    d3_options,
    image_directory,
    session_directory,
    short_evaluations,
    small_d3_options,
)
from tests.fake_accelerator import install_accelerator


@pytest.fixture(scope="session", autouse=True)
def device():
    return install_accelerator()
