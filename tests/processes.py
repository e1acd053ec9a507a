"""Python commands in new CPU-only processes, which are forked from one that has the libraries.

A new interpreter takes several seconds to import them. Tests of imports, and of settings that a
library reads on import, need `subprocess` instead.
"""

import gc
import multiprocessing
import os
import runpy
import socket
import sys
import tempfile
from multiprocessing import connection, forkserver
from pathlib import Path
from unittest.mock import patch

_ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
_TIMEOUT_SECONDS = 600
# Nothing that imports adapters_lib.registry, which a command may extend before its first use.
_PRELOADED_MODULES = [
    *("accelerate", "adapters_lib.models", "adapters_lib.runner.training", "open_clip", "pytest"),
    *("scipy.stats", "sklearn.linear_model", "timm", "torch._dynamo", "torchattacks"),
    *("transformers.models.gpt2.modeling_gpt2", "transformers.trainer"),
]


def run_python(*arguments, cwd=None, expected_exit_code=0):
    """Run `-m MODULE`, `-c CODE` or a script, with its arguments. Return its standard output."""
    return _run_processes(arguments, [{}], cwd, expected_exit_code)


def run_two_ranks(*arguments):
    """As `run_python`, in two processes that have the environment variables of torchrun."""
    shared = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_port())}
    return _run_processes(arguments, [shared | {"RANK": r, "LOCAL_RANK": r} for r in "01"])


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _run_processes(arguments, environments, cwd=None, expected_exit_code=0):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED_MODULES)
    with patch.dict(os.environ, _ENVIRONMENT), tempfile.TemporaryDirectory() as directory:
        forkserver.ensure_running()
        stdout, stderr = log_paths = Path(directory, "stdout"), Path(directory, "stderr")
        processes = [
            context.Process(
                target=_execute_command,
                args=([*map(str, arguments)], os.environ | environment, cwd, log_paths),
            )
            for environment in environments
        ]
        running = {}
        try:
            for process in processes:
                process.start()
                running[process.sentinel] = process
            # In the order of exit, because the other ranks wait indefinitely for a failed one.
            while running:
                ready = connection.wait(running, _TIMEOUT_SECONDS)
                assert ready, f"Timeout after {_TIMEOUT_SECONDS} s.\n{stderr.read_text()}"
                (process := running.pop(ready[0])).join()
                assert process.exitcode == expected_exit_code, (
                    f"Exit code {process.exitcode}.\n{stdout.read_text()}\n{stderr.read_text()}"
                )
        finally:
            for process in running.values():
                process.kill()
        return stdout.read_text()


def _execute_command(arguments, environment, cwd, log_paths):
    gc.freeze()  # a collection would traverse, and so copy, every preloaded object
    for descriptor, path in enumerate(log_paths, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd or ".")
    match arguments:
        case ["-m", module, *rest]:
            sys.argv = [module, *rest]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["-c", code, *rest]:
            sys.argv = ["-c", *rest]
            exec(code, {"__name__": "__main__"})
        case [script, *_]:
            sys.argv = arguments
            runpy.run_path(script, run_name="__main__")
