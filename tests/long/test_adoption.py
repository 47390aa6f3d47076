"""Installing this package as a user does, and running it as a contributor's CI does."""

import json
import os
import pwd
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import pytest
import uv

from ci.maintain.suite_runs import CHECKOUT, python_of
from tests.support.helpers import NEWEST

UV = uv.find_uv_bin()
OURS = ("pytest-vllm-guard", "pytest", "pytest-xdist", "pystack", "google-re2", "uv")
KERNEL_CASES, ENGINE_CASES = "flashinfer_4267 or vllm_27194", "49377 and not async_llm"
FEW = ("--guard-gpu=sim", "-m", "b200", "-k", f"{KERNEL_CASES} or ({ENGINE_CASES})")
DEVELOPMENT_VERSION = "0.99.0.dev12"


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    print(done.stdout, done.stderr)
    return done


def versions_in(python):
    listed = run(UV, "pip", "list", "--python", python, "--format=json").stdout
    return {each["name"]: each["version"] for each in json.loads(listed)}


def newest(package):
    return f"{package}=={versions_in(python_of(NEWEST))[package]}"


@pytest.fixture
def home():
    """Outside pytest's own folder, which no other user may enter."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)


@pytest.fixture
def python(home):
    """Gives the Python of an empty environment."""
    base = "/usr/bin/python3" if Path("/usr/bin/python3").exists() else sys.executable
    run(UV, "venv", "--python", base, home / "venv").check_returncode()
    return home / "venv/bin/python"


def as_a_plain_user(home, *command, offline=False):
    """Root becomes nobody, to whom all but `work` is read-only. Others make that so themselves."""
    work, is_root = home / "work", os.geteuid() == 0
    work.mkdir(exist_ok=True)
    if is_root:
        nobody = pwd.getpwnam("nobody")
        shutil.chown(work, nobody.pw_uid)
        command = (
            "setpriv",
            f"--reuid={nobody.pw_uid}",
            f"--regid={nobody.pw_gid}",
            "--clear-groups",
            *command,
        )
    else:
        run("find", home / "venv", "-type", "d", "-exec", "chmod", "a-w", "{}", "+")
    if offline:
        loopback = "import fcntl, os, socket, struct, sys; "
        loopback += "fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH22x', b'lo', 1)); "
        loopback += "os.execvp(sys.argv[1], sys.argv[1:])"
        command = (
            "unshare",
            "--net" if is_root else "-rn",
            sys.executable,
            "-c",
            loopback,
            *command,
        )
    try:
        return run(*command, cwd=work, env={"HOME": str(work), "PATH": os.defpath})
    finally:
        run("find", home / "venv", "-type", "d", "-exec", "chmod", "u+w", "{}", "+")


def test_a_wheel_and_a_git_url_work_for_a_plain_user_and_offline(home, python):
    run(UV, "pip", "install", "--python", python, newest("vllm")).check_returncode()
    before = versions_in(python)
    run(UV, "build", "--wheel", "--out-dir", home, CHECKOUT).check_returncode()
    (wheel,) = home.glob("*.whl")
    for source, offline in ((wheel, False), (f"git+{CHECKOUT.as_uri()}", True)):
        install = [UV, "pip", "install", "--python", python, f"--reinstall-package={OURS[0]}"]
        run(*install, "--compile-bytecode", source).check_returncode()
        after = versions_in(python)
        assert before.items() <= after.items()
        assert after.keys() >= set(OURS)
        command = home / "venv/bin/vllm-guard"
        for words, evidence in (
            (["kernel", "-m", "b200", "-k", KERNEL_CASES], "emulated"),
            (["engine", "-k", ENGINE_CASES], "emulated"),
        ):
            done = as_a_plain_user(home, command, "run", *words, "--guard-gpu=sim", offline=offline)
            assert done.returncode == 0
            assert f"Evidence {evidence}" in done.stdout
    assert "modules" in as_a_plain_user(home, command, "cache").stdout


def download(package, kind, folder):
    found = run(UV, "tool", "run", "unearth", kind, "--download", folder, newest(package))
    return json.loads(found.stdout)["local_path"]


def source_tree(package, home):
    """Upstream's own, from its source distribution."""
    shutil.unpack_archive(download(package, "--no-binary", home), home / "source")
    (tree,) = (home / "source").iterdir()
    return tree


@pytest.fixture
def workflow(home, python):
    """Runs one of the workflows' scripts in a folder, and returns its status."""
    variables = {
        **os.environ,
        "PATH": f"{Path(UV).parent}:{os.environ['PATH']}",
        "PYTHON": str(python),
        "PYTHONDONTWRITEBYTECODE": "",
        "VLLM_GUARD_CACHE": str(home / "cache"),
        "UV_LINK_MODE": "copy",  # the script changes the times of files
        "CI": "true",
        "GITHUB_STEP_SUMMARY": str(home / "summary.md"),
    }

    def run_script(name, folder, *words, **more):
        return run(CHECKOUT / "ci" / name, *words, cwd=folder, env=variables | more).returncode

    return run_script


def test_the_workflows_scripts_on_vllms_source(home, python, workflow):
    source, summary = source_tree("vllm", home), home / "summary.md"
    build = {
        "SETUPTOOLS_SCM_PRETEND_VERSION": DEVELOPMENT_VERSION,
        "VLLM_PRECOMPILED_WHEEL_LOCATION": download("vllm", "--only-binary", home),
    }

    def compiled():
        return {path: path.stat().st_mtime for path in home.glob("cache/modules/**/*.o")}

    assert workflow("install-checkout", source, **build) == 0
    assert workflow("guard", source, *FEW, MIN_KERNEL_CASES="3", MIN_ENGINE_CASES="1") == 0
    for suite, cases in (("kernel", 3), ("engine", 1)):
        junit = ElementTree.parse(source / f"guard-results/{suite}.xml")
        assert len(junit.findall(".//testcase")) == cases
    assert summary.read_text().count(f"vllm {DEVELOPMENT_VERSION}") == 2

    kept = compiled()
    reinstall = ["--reinstall", "--no-deps", "--link-mode=copy", newest("flashinfer-python")]
    run(UV, "pip", "install", "--python", python, *reinstall).check_returncode()
    assert workflow("guard", source, *FEW, SUITES="kernel") == pytest.ExitCode.NO_TESTS_COLLECTED
    assert "Too few cases were checked: 3, and 1,200 are required" in summary.read_text()
    assert kept
    assert compiled() == kept


def test_a_contributors_edit_to_flashinfers_source_is_what_runs(home, workflow):
    source = source_tree("flashinfer-python", home)
    (source / "flashinfer/_build_meta.py").unlink()  # a clone has neither of these
    shutil.rmtree(source / "flashinfer_python.egg-info")
    (source / "version.txt").write_text(DEVELOPMENT_VERSION)
    options = {"SUITES": "kernel", "MIN_KERNEL_CASES": "3"}
    assert workflow("install-checkout", source) == 0
    assert workflow("guard", source, *FEW, **options) == 0
    assert f"flashinfer-python {DEVELOPMENT_VERSION}" in (home / "summary.md").read_text()

    header = source / "include/flashinfer/attention/variants.cuh"
    header.write_text(header.read_text().replace("sm_scale * math::log2e", "sm_scale"))
    assert workflow("guard", source, *FEW, **options) == 1
    assert "is off by" in (home / "summary.md").read_text()
