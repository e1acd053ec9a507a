import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import read_code_blocks
from tests.processes import run_python

ROOT = Path(__file__).parents[2]

# Follows the recipe in docs/extending.md, and adds it only to the registry's two tables.
REGISTRATION = """
import sys

from adapters_lib import registry
from adapters_lib.runner.recipe import Command

registry.RECIPES |= {"linear": LINEAR_RECIPE}
registry.RECIPE_COMMANDS |= {"linear train": Command(LinearConfig, train_run)}

from adapters_lib.cli import main

images, run = sys.argv[1:]
main(["linear", "train", "--data", images, "--out", run])
main(["evaluate", run, "--save", "--suite", "pgd20"])
main(["predict", run, images])
main(["report", run, "--out", f"{run}/report.html"])
main(["export", run])
"""


@pytest.mark.slow
def test_registered_recipe_works_with_the_generic_commands(image_directory, tmp_path):
    program = read_code_blocks(ROOT / "docs/extending.md")[-1] + REGISTRATION
    assert run_python("-c", program, image_directory, tmp_path).count(".png\t") == 48
    assert json.loads((tmp_path / "metrics.json").read_text())["evaluation"]["samples"] == 12
    assert "linear" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert (tmp_path / "export/model.safetensors").exists()


@pytest.mark.slow
def test_package_imports_when_lazy_imports_are_eager():
    program = (
        "import sys; "
        "sys.set_lazy_imports_filter(lambda importer, *_: 'adapters_lib' not in importer); "
        "import adapters_lib.cli; assert 'adapters_lib.d3.training' in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT)
