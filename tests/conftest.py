import functools
import json
import os
import subprocess
import sys
import textwrap

import pytest

from ci import OFFLINE
from ci.maintain.altered_copies import alter
from ci.maintain.suite_runs import CHECKOUT, python_of
from pytest_vllm_guard.core.variables import changed_variables
from pytest_vllm_guard.hardware.profiles import PROFILES
from pytest_vllm_guard.hardware.toolkit import find_toolkit
from pytest_vllm_guard.hardware.variables import QUIET_VARIABLES
from pytest_vllm_guard.simulator.build.stand_in import build_libraries
from pytest_vllm_guard.simulator.environment import stand_in_variables
from tests.support.helpers import NEWEST, OTHER_PLUGINS, Run

# No fixture is in force yet when a GPU test's processes start.
os.environ.update(OFFLINE)


@pytest.fixture(scope="session", autouse=True)
def _no_traffic():
    """vLLM reaches out by default."""
    with changed_variables(QUIET_VARIABLES):
        yield


@pytest.fixture
def run_pytest(tmp_path):
    """Runs a real pytest, by default in the test's own folder."""

    def run(*arguments, python=sys.executable, cwd=tmp_path, env=None, plugins=()):
        record = tmp_path / "record.json"
        record.unlink(missing_ok=True)
        options = ["-o", f"cache_dir={tmp_path / 'cache'}", f"--guard-json={record}"]
        # They are slow to load, so a test that needs one names it.
        options += [f"-pno:{name}" for name in OTHER_PLUGINS if name not in plugins]
        done = subprocess.run(
            [python, "-m", "pytest", *options, *map(str, arguments)],
            cwd=cwd,
            env={**os.environ, "COLUMNS": "200", **(env or {})},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=3000,
            start_new_session=True,  # some of their tests kill their own process group
            check=False,
        )
        print(done.stdout)
        written = json.loads(record.read_text()) if record.exists() else None
        return Run(done.returncode, done.stdout, written)

    return run


@pytest.fixture
def vllm_guard(tmp_path):
    """Runs the real command in the test's folder, on one of ci/stack's stacks or on this one."""

    def run(*arguments, stack=None, env=None, **options):
        done = subprocess.run(
            [
                python_of(stack) if stack else sys.executable,
                "-m",
                "pytest_vllm_guard",
                *map(str, arguments),
            ],
            cwd=tmp_path,
            env={**os.environ, **(env or {})},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=3000,
            check=False,
            **options,
        )
        output = done.stdout.decode(errors="replace")
        print(output)
        return Run(done.returncode, output, None)

    return run


@pytest.fixture
def write(tmp_path):
    """Writes indented source to a file in the test's folder."""

    def write_file(source, name="test_it.py"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))
        return path

    return write_file


@pytest.fixture
def run_suite(run_pytest):
    """Runs a shipped suite from the checkout, simulated, on one of ci/stack's stacks."""

    def run(stack, *arguments, suite="kernel_tests", **options):
        return run_pytest(
            suite, "--guard-gpu=sim", *arguments, python=python_of(stack), cwd=CHECKOUT, **options
        )

    return run


@pytest.fixture
def altered(tmp_path):
    """The variables under which the newest stack has a copy of a package with one line changed."""
    return functools.partial(alter, python_of(NEWEST), tmp_path / "altered")


@pytest.fixture
def altered_vllm(altered):
    return functools.partial(altered, "vllm")


@pytest.fixture(scope="session")
def libraries():
    return build_libraries(find_toolkit((10, 0)))


@pytest.fixture
def machine_with(libraries, tmp_path):
    """The variables under which NVML reports this device, though CUDA has none."""

    def variables(name, gpu_class="h100"):
        folder = tmp_path / "driver"
        folder.mkdir(exist_ok=True)
        (folder / "libnvidia-ml.so.1").unlink(missing_ok=True)
        (folder / "libnvidia-ml.so.1").symlink_to(libraries / "libnvidia-ml.so.1")
        profile = PROFILES[gpu_class]
        described = stand_in_variables(profile, libraries)["GUARD_SIMULATED_GPU"]
        return {
            "LD_LIBRARY_PATH": str(folder),
            "GUARD_SIMULATED_GPU": described.replace(profile.names[0], name),
            "CUDA_VISIBLE_DEVICES": "0",
        }

    return variables


@pytest.fixture(scope="session")
def mock_nvml(tmp_path_factory):
    library = tmp_path_factory.mktemp("nvml") / "libnvidia-ml.so.1"
    source = CHECKOUT / "tests/support/nvml_with_gpus.cpp"
    subprocess.run(["c++", "-shared", "-fPIC", source, "-o", library], check=True)
    return library


@pytest.fixture
def node(libraries, mock_nvml):
    """The variables of a node that we take for a real one. The stand-in plays its driver."""

    def variables(cards, gpu_class="b200"):
        profile = PROFILES[gpu_class]
        described = stand_in_variables(profile, libraries)
        del described["CUDA_VISIBLE_DEVICES"]
        return {
            **described,
            "LD_LIBRARY_PATH": f"{mock_nvml.parent}:{libraries}",
            "CARDS": cards,
            "CARD_NAME": profile.names[0],
        }

    return variables


@pytest.fixture(scope="session")
def built_faults(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    build = ["c++", "-O0", "-pthread", CHECKOUT / "tests/support/faults.cpp", "-o"]
    subprocess.run([*build, folder / "libfaults.so", "-shared", "-fPIC"], check=True)
    subprocess.run([*build, folder / "divides", "-no-pie"], check=True)
    return folder


@pytest.fixture
def faults(built_faults, write):
    """A module `faults` in the test's folder. Calls through its `native` hold the GIL."""
    source = f"""
        import ctypes, multiprocessing
        native = ctypes.PyDLL("{built_faults}/libfaults.so")
        program = "{built_faults}/divides"
        def python_site(name): getattr(native, name)()
        def hiding(method, target, *arguments, patience=None):
            process = multiprocessing.get_context(method).Process(target=target, args=arguments)
            process.start()
            process.join(patience)
            return process
    """
    write(source, "faults.py")


@pytest.fixture
def check(vllm_guard, tmp_path):
    def run(*arguments, stack=NEWEST, **options):
        record = tmp_path / "check.json"
        done = vllm_guard("check", f"--json={record}", *arguments, stack=stack, **options)
        done.record = json.loads(record.read_text())
        (done.deployment,) = done.record["deployments"].values()
        done.problems = {
            each["subject"]: each["text"]
            for each in done.deployment["judgements"]
            if each["outcome"] == "failed"
        }
        return done

    return run
