"""`python -m benchmarks gpu`: everything that needs a GPU, the most valuable first."""

import math
import multiprocessing
import os
import runpy
import shlex
import sys
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pydantic import PositiveFloat, PositiveInt

from adapters_lib.runner import files
from adapters_lib.runner.options import Options

# They run alone: the first ones before the others, and the last after them.
_TIMED_JOBS, _LAST_JOB = ("steps", "attacks", "cifar10"), "encoder"
_SHUTDOWN_TIMEOUT = 20  # seconds, for a training to save its checkpoint


class GpuSuite(Options):
    """Runs each job that has no saved result. Repeat the command to resume."""

    out: Path = Path("build/bench/gpu")
    """The directory for the runs, and for each job's result and log."""
    minutes: PositiveFloat | None = None
    """The time limit. A training that it stops resumes from its checkpoint."""
    only: tuple[str, ...] = ()
    """Run only these jobs."""
    parallel: PositiveInt = 3
    """How many of the jobs that are not timed run side by side."""
    cifar10: str = "cifar10"
    """All of CIFAR-10, as a name or an .npz file."""
    caltech101: str = "caltech101"
    """A name or a directory."""
    pets: str = "oxford_pets"
    """A name or a directory."""
    dtd: str = "dtd"
    """A name or a directory."""
    flags: Path | None = None
    """A TOML file with further flags for any job, such as d3 = '--weights resnet18.pth'."""

    def list_jobs(self) -> dict[str, list[str]]:
        """Return each job's arguments to `python -m`."""

        def build_training(name: str, command: str, source: str) -> dict[str, list[str]]:
            paths = "--data", source, "--out", str(self.out / name)
            return {name: ["adapters_lib", *command.split(), *paths]}

        network = "--model adapters_lib.classifier.networks:build_preact_resnet18"
        autoattack = "--suite autoattack --samples 1000 --batch-size 1000 --save"
        jobs = {
            "steps": ["benchmarks", "steps"],
            "attacks": ["benchmarks", "accelerator"],
            **build_training("cifar10", f"train {network} --replay --suite pgd20", self.cifar10),
            "autoattack": ["adapters_lib", "evaluate", str(self.out / "cifar10")],
            "tests": [
                "pytest",
                "-q",
                "--numprocesses",
                "8",
                "-m",
                "not download and not exhaustive",
            ],
        }
        jobs["autoattack"] += f"{network} {autoattack}".split()
        for name, source in ("caltech101", self.caltech101), ("pets", self.pets):
            for preset in "paper", "gpu":
                jobs |= build_training(f"{name}-{preset}", f"clip train --preset {preset}", source)
        jobs |= build_training("pets-pgd", "clip train --preset paper --method pgd", self.pets)
        jobs |= build_training("d3", "d3 train --preset gpu", self.cifar10)
        sizes = "--model facebook/dinov2-small --steps 2000 --batch-size 64"
        sources = "--data", self.caltech101, "--test-data", self.pets, self.dtd
        jobs["encoder"] = ["benchmarks", "encoder", *sizes.split(), *sources]
        flags = tomllib.loads(files.read_text(self.flags)) if self.flags else {}
        if unknown := [name for name in (*self.only, *flags) if name not in jobs]:
            raise ValueError(f"There is no job {unknown[0]!r}. Choose from {', '.join(jobs)}.")
        return {
            n: [*jobs[n], *shlex.split(flags.get(n, ""))] for n in jobs if n in (self.only or jobs)
        }

    def run(self) -> str:
        jobs, deadline = self.list_jobs(), time.monotonic() + 60 * (self.minutes or math.inf)
        self.out.mkdir(parents=True, exist_ok=True)

        def run_job(name: str) -> str:
            status = _run_job(jobs[name], self.out / name, deadline)
            print(f"{name}: {status.partition(os.linesep)[0]}", file=sys.stderr, flush=True)
            return f"## {name}: {status}"

        sections = [run_job(name) for name in jobs if name in _TIMED_JOBS]
        with ThreadPoolExecutor(self.parallel) as pool:
            sections += pool.map(
                run_job, [name for name in jobs if name not in (*_TIMED_JOBS, _LAST_JOB)]
            )
        sections += [run_job(_LAST_JOB)] if _LAST_JOB in jobs else []
        return "\n\n".join(sections)


def _run_job(arguments: list[str], stem: Path, deadline: float) -> str:
    """Return a line of status, and the job's output if it has finished."""
    result_path, output_path, log_path = (stem.with_suffix(s) for s in (".json", ".txt", ".log"))
    if not result_path.exists() or files.read_json(result_path)["arguments"] != arguments:
        if (start_time := time.monotonic()) >= deadline:
            return "not started within the time limit"
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["adapters_lib.api", "open_clip", "scipy.stats"])
        process = context.Process(target=_run_module, args=(arguments, output_path, log_path))
        process.start()
        process.join(deadline - start_time if math.isfinite(deadline) else None)
        if process.is_alive():
            process.terminate()
            process.join(_SHUTDOWN_TIMEOUT)
            process.kill()
            return "stopped at the time limit"
        if process.exitcode:
            return f"failed, see {output_path} and {log_path}"
        result = {"arguments": arguments, "seconds": time.monotonic() - start_time}
        files.write_json(result_path, result | {"output": files.read_text(output_path)})
    saved = files.read_json(result_path)
    return f"finished in {saved['seconds']:.0f} s{os.linesep * 2}{saved['output'].strip()}"


def _run_module(arguments: list[str], output_path: Path, log_path: Path) -> None:
    for stream, path, mode in (sys.stdout, output_path, "wb"), (sys.stderr, log_path, "ab"):
        with path.open(mode) as file:
            os.dup2(file.fileno(), stream.fileno())
    sys.argv = arguments
    runpy.run_module(arguments[0], run_name="__main__")
