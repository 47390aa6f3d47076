"""`rehearse`'s branch for real GPUs, through vLLM's own executor on the CPU platform."""

import pytest

from tests.releases.test_production_files import model, on_real_gpus
from tests.support.helpers import MIDDLE, NEWEST

__all__ = ["model"]


@pytest.mark.parametrize("stack", [MIDDLE, NEWEST])
@pytest.mark.parametrize("flag", ["--nnodes=2", "--distributed-executor-backend=ray"])
def test_the_ranks_of_several_nodes_start_and_serve_here(model, stack, flag):
    rehearsal = on_real_gpus(model, "-tp=2", "--max-num-batched-tokens=64", flag, stack=stack)
    assert (rehearsal["finished"], rehearsal["failure"], rehearsal["gaps"]) == (True, None, [])
    assert rehearsal["left_out"][0].startswith("Every rank ran on this machine")
    assert not any("we refused" in each for each in rehearsal["left_out"])


def test_cards_that_a_server_holds_are_left_to_it(model, mock_nvml, write, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(mock_nvml.parent))
    monkeypatch.setenv("USED_MIB", str(write("70000", "used")))
    rehearsal = on_real_gpus(model, variables=["CUDA_VISIBLE_DEVICES=2"])
    assert rehearsal["failure"] is None
    assert "70000 MiB of GPU-card2 are in use" in rehearsal["gaps"][0]


def test_more_ranks_than_this_machine_has_gpus_is_no_fault_of_the_deployment(model):
    rehearsal = on_real_gpus(model, "-tp=4", "--nnodes=2")
    assert rehearsal["failure"] is None
    assert "4 ranks on several nodes" in rehearsal["gaps"][0]


def test_a_miniature_is_served_by_processes_that_vllm_spawns(model):
    miniature = on_real_gpus(model, "-tp=2", act="miniature")
    run = miniature["run"]
    assert (run["finished"], run["failure"], run["gaps"]) == (True, None, [])
    assert (miniature["ranks"], "HTTP" in run["checks"]) == (2, True)
    assert not [each for each in run["substitutes"] if "spawning" in each["seam"]]
