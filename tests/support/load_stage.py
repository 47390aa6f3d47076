"""Takes many command lines through the stage `load`, with one import of vLLM."""

import json
import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

from ci.maintain.suite_runs import CHECKOUT, python_of
from pytest_vllm_guard.deployment.description import ServeCommand


def load_all(stack, gpu, commands, folder):
    """`commands` has the arguments of each case. Returns the rehearsal of each, as JSON."""
    command = [python_of(stack), "-m", __name__, gpu, json.dumps(commands), folder]
    subprocess.run(command, cwd=CHECKOUT, check=True, timeout=3000)
    return {
        name: json.loads((folder / f"{name}.json").read_text())["rehearsal"] for name in commands
    }


def _load(words, gpu, output):
    from vllm.v1.engine.core import EngineCore

    from pytest_vllm_guard.engine.journal import Journal
    from pytest_vllm_guard.engine.start import process
    from pytest_vllm_guard.engine.start.launch import Order

    EngineCore._initialize_kv_caches = lambda *_: sys.exit()
    journal = Journal(output, True)
    try:
        order = Order(ServeCommand(words, str(output.parent)), gpu, "full")
        process._rehearse(order, journal, output.with_suffix(".hollow"))
    except SystemExit:
        journal.found.finished = True
    except Exception as error:
        process._note_error(error, journal)
    journal.save()
    for stage in multiprocessing.active_children():
        stage.kill()
    os._exit(0)


def _main(gpu, commands, folder):
    from pytest_vllm_guard.hardware.profiles import PROFILES
    from pytest_vllm_guard.simulator import environment
    from pytest_vllm_guard.simulator.policy import REHEARSAL, policy

    if policy() != REHEARSAL:
        variables = environment.simulated_variables(PROFILES[gpu].simulated(), REHEARSAL)
        os.execve(sys.executable, sys.orig_argv, os.environ | variables)

    from pytest_vllm_guard.simulator.cuda import runtime

    runtime.allow_forks(True)
    import vllm.v1.worker.gpu_worker  # noqa: F401

    from pytest_vllm_guard.engine.start import configuration, engine_core  # noqa: F401

    for name, words in json.loads(commands).items():
        if not (child := os.fork()):
            _load(words, PROFILES[gpu].simulated(), Path(folder, f"{name}.json"))
        os.waitpid(child, 0)


if __name__ == "__main__":
    _main(*sys.argv[1:])
