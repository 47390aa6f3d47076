"""vLLM's C++ kernels are executed from their source, in its own tests and in our suites."""

import tarfile

import pytest

from ci.maintain.suite_runs import CHECKOUT, python_of, source_distribution_of
from tests.support.helpers import NEWEST

THEIRS = """
    import pytest, torch
    from vllm import _custom_ops

    @pytest.mark.parametrize("gate", [2.0, -1.0, 0.0])
    def test_silu(gate):
        out = torch.zeros(1, 8).half().cuda()
        torch.ops._C.silu_and_mul(out, torch.full((1, 16), gate).half().cuda())
        expected = torch.nn.functional.silu(torch.tensor(gate)) * gate
        assert out.cpu().unique().item() == pytest.approx(expected.item(), abs=0.01)
"""


@pytest.fixture
def checkout(tmp_path):
    with tarfile.open(source_distribution_of(NEWEST)) as packed:
        for member in packed:
            member.name = member.name.partition("/")[2]
            if member.name.startswith(("csrc/", "CMakeLists.txt")):
                packed.extract(member, tmp_path / "vllm", filter="data")
    return tmp_path / "vllm"


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_an_edit_of_a_kernel_is_a_regression_under_xdist(vllm_guard, write, checkout):
    write(THEIRS, "test_theirs.py")
    before = set(checkout.rglob("*"))

    def simulate(record):
        pytest_ = (python_of(NEWEST), "-m", "pytest", "-n2", f"--guard-json={record}")
        words = ("simulate", "--gpu=h100", f"--source={checkout}", "--", *pytest_, "test_theirs.py")
        return vllm_guard(*words, stack=NEWEST)

    sound = simulate("old.json")
    assert (sound.status, "csrc/activation_kernels.cu" in sound.output) == (0, True)
    edit(checkout / "csrc/activation_kernels.cu", "expf(-fval.", "expf(fval.")
    assert simulate("new.json").status == 1
    compared = vllm_guard("compare", "old.json", "new.json")
    assert (compared.status, "2 cases regressed" in compared.output) == (1, True)
    assert set(checkout.rglob("*")) == before


def test_our_suite_runs_the_cache_write_itself(run_suite, checkout):
    def run(source):
        chosen = "test_step and native-q129-kv129"
        done = run_suite(NEWEST, "-m", "h100", "-k", chosen, "-x", f"--guard-source={source}")
        return [each for each in done.record["results"] if each["evidence"] == "emulated"]

    sound = run(source_distribution_of(NEWEST))
    assert {each["outcome"] for each in sound} <= {"passed", "xfailed"}
    assert "csrc/cache_kernels.cu" in sound[0]["properties"]["guard_compiled_from"]
    edit(checkout / "csrc/cache_kernels.cu", "= slot_idx % block_size;", "= 0;")
    assert run(checkout)[-1]["finding"]["summary"].startswith("output: ")


def test_42325_shows_in_the_source_of_its_release(vllm_guard):
    stack = "vllm-0.20.0"
    script = CHECKOUT / "docs/reproducers/simulated/vllm_42325.py"
    words = (f"--source={source_distribution_of(stack)}", "--", python_of(stack), script)
    done = vllm_guard("simulate", "--gpu=h100", *words, stack=stack)
    assert (done.status, "of the values differ" in done.output) == (1, True)
