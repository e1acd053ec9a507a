from pathlib import Path

import pytest

from tests.processes import run_python


@pytest.mark.slow
def test_accelerator_directory_passes_in_a_subprocess():
    arguments = "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/accelerator"
    assert "[100%]" in run_python(*arguments, cwd=Path(__file__).parents[1])
