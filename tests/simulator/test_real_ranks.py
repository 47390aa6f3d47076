"""Ranks that are real processes, under torch alone."""

import os
import subprocess
import sys

from pytest_vllm_guard.hardware.profiles import PROFILES
from pytest_vllm_guard.simulator.environment import count_variables, simulated_variables
from pytest_vllm_guard.simulator.policy import SERVER

TESTS = """
    import contextlib, ctypes, fcntl, multiprocessing, os, signal, threading, time
    from pytest_vllm_guard.simulator.cuda import ledger, log, runtime
    from pytest_vllm_guard.simulator.ranks import switch
    runtime.allow_forks(True)
    import pytest, torch, torch.distributed as dist

    @pytest.fixture
    def run(tmp_path):
        '''Returns the problems, once there are any or every rank has ended.'''
        def rank_of(work, rank, ranks):
            torch.cuda.set_device(rank)
            dist.init_process_group("nccl", f"file://{tmp_path}/store", rank=rank, world_size=ranks)
            work(rank, dist.new_group(backend="gloo"))
            os._exit(0)

        def running(work, ranks=2, around=contextlib.nullcontext):
            log.start_afresh()
            fork = multiprocessing.get_context("fork")
            with contextlib.closing(switch.Switch(0)) as joined, around(joined):
                family = [fork.Process(target=rank_of, args=(work, i, ranks)) for i in range(ranks)]
                try:
                    for each in family:
                        each.start()
                    for _ in range(1200):
                        time.sleep(0.1)
                        has_ended = not any(each.is_alive() for each in family)
                        problems = ledger.take_problems()
                        if problems.faults or problems.gaps or has_ended:
                            break
                    running.compared = joined.compared()
                    assert problems != NONE or all(each.exitcode == 0 for each in family)
                    return problems
                finally:
                    for each in family:
                        each.kill()
                        each.join()
        return running

    NONE = ledger.Problems([], [])

    def on_gpu(*values, dtype=torch.float32):
        return torch.tensor(values, dtype=dtype, device="cuda")

    def fault_of(problems, code):
        assert not problems.gaps
        (fault,) = problems.faults
        assert fault.symptoms[0].code == code, fault
        return fault.message

    def test_data_moves(run):
        def work(rank, cpu):
            assert on_gpu(1).device.index == torch.cuda.current_device() == rank
            dist.all_reduce(summed := on_gpu(rank, 1, dtype=torch.bfloat16))
            assert summed.tolist() == [3, 3]
            dist.all_reduce(most := on_gpu(rank, -rank, dtype=torch.int64), dist.ReduceOp.MAX)
            assert most.tolist() == [2, 0]
            dist.all_gather_into_tensor(gathered := on_gpu(0, 0, 0), on_gpu(rank + 1))
            assert gathered.tolist() == [1, 2, 3]
            dist.reduce_scatter_tensor(share := on_gpu(0), gathered * rank)
            assert share.item() == 3 * (rank + 1)
            dist.broadcast(told := on_gpu(rank), 2)
            dist.reduce(total := on_gpu(rank + 1), 1)
            assert (told.item(), total.item()) == (2, 6 if rank == 1 else rank + 1)
            dist.all_to_all_single(traded := on_gpu(0, 0, 0), gathered + 10 * rank)
            assert traded.tolist() == [rank + 1, rank + 11, rank + 21]
            passed, before = on_gpu(0), (rank - 1) % 3
            ring = [(dist.irecv, passed, before), (dist.isend, on_gpu(rank), (rank + 1) % 3)]
            for each in dist.batch_isend_irecv([dist.P2POp(*each) for each in ring]):
                each.wait()
            assert passed.item() == before
            dist.all_gather_object(names := [None] * 3, "x" * rank, group=cpu)
            assert names == ["", "x", "xx"]
            dist.barrier()
        assert run(work, 3) == NONE
        assert run.compared >= 13

    def test_a_graph_meets_at_each_replay(run):
        def work(rank, cpu):
            dist.all_reduce(values := on_gpu(0))
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                dist.all_reduce(values)
            for step in range(3):
                values.fill_(rank + step)
                graph.replay()
                assert values.item() == 1 + 2 * step
        assert run(work) == NONE

    def test_symmetric_memory_sums_by_contract(run):
        def work(rank, cpu):
            import torch.distributed._symmetric_memory as symmetric
            buffer = symmetric.empty(8, device="cuda", dtype=torch.bfloat16)
            assert symmetric.rendezvous(buffer, cpu.group_name).rank == rank
            torch.ops.symm_mem.two_shot_all_reduce_(buffer.fill_(rank + 1), "sum", cpu.group_name)
            assert buffer.tolist() == [3] * 8
        assert run(work) == NONE

    def test_a_copy_to_another_rank_arrives_with_its_flag(run):
        class Handle(ctypes.Structure):
            _fields_ = [("bytes", ctypes.c_ubyte * 64)]

        def work(rank, cpu):
            cuda, word = runtime.library(), ctypes.c_uint64
            own, handle, theirs = runtime.allocate(16), Handle(), word()
            cuda.cudaIpcGetMemHandle(ctypes.byref(handle), word(own))
            dist.all_gather_object(handles := [None] * 2, bytes(handle), group=cpu)
            opened = Handle.from_buffer_copy(handles[1 - rank])
            cuda.cudaIpcOpenMemHandle(ctypes.byref(theirs), opened, 0)
            cuda.cudaMemcpyAsync(word(theirs.value + 8), b"rank %d" % rank, word(6), 4, None)
            cuda.cuStreamWriteValue64_v2(None, theirs, word(1), 0)
            cuda.cuStreamWaitValue64_v2(None, word(own), word(1), 0)
            assert ctypes.string_at(runtime.host_address(own + 8), 6) == b"rank %d" % (1 - rank)
        assert run(work) == NONE

    def test_sizes_that_differ(run):
        def sums_its_own_size(rank, cpu):
            dist.all_reduce(on_gpu(0))
            dist.all_reduce(torch.zeros(4 + rank, device="cuda"))
            open("went on", "w")
        message = fault_of(run(sums_its_own_size), "ranks.parted")
        assert "rank 0 calls ncclAllReduce of 16 bytes of float32 (sum); rank 1 calls" in message
        assert message.count("in sums_its_own_size") == 2 and not os.path.exists("went on")

    def test_calls_that_differ_on_the_cpu(run):
        def work(rank, cpu):
            values = torch.zeros(2)
            dist.broadcast(values, 0, cpu) if rank else dist.all_reduce(values, group=cpu)
        assert "rank 1 calls torch's broadcast on the CPU" in fault_of(run(work), "ranks.parted")

    def blocks_elsewhere():
        os.read(os.pipe()[0], 1)

    @pytest.mark.parametrize(("leave", "words"), [
        (blocks_elsewhere, "in blocks_elsewhere"),
        (lambda: os.kill(os.getpid(), signal.SIGSTOP), "rank 1 is stopped, after ncclAllReduce"),
        (lambda: os._exit(0), "rank 1 has ended"),
    ])
    def test_a_rank_that_never_comes(run, leave, words):
        def work(rank, cpu):
            dist.all_reduce(on_gpu(0))
            leave() if rank else dist.all_reduce(on_gpu(0, 0))
        message = fault_of(run(work), "ranks.stalled")
        assert "rank 0 waits in ncclAllReduce of 8 bytes" in message and words in message

    def test_a_slow_rank_is_no_fault(run, tmp_path):
        def work(rank, cpu):
            if rank:
                end = time.monotonic() + 8
                while time.monotonic() < end:
                    pass
            began = time.process_time()
            dist.all_reduce(torch.zeros(1), group=cpu)
            assert time.process_time() - began < 0.5
        assert run(work) == NONE

    def test_a_rank_that_waits_for_another_runs_build_is_no_fault(run, tmp_path):
        def work(rank, cpu):
            if rank:
                fcntl.flock(os.open(tmp_path, os.O_RDONLY), fcntl.LOCK_EX)
            dist.all_reduce(torch.zeros(1), group=cpu)
        fcntl.flock(held := os.open(tmp_path, os.O_RDONLY), fcntl.LOCK_EX)
        threading.Timer(10, fcntl.flock, (held, fcntl.LOCK_UN)).start()
        assert run(work) == NONE

    def test_an_answer_that_never_comes(run):
        def work(rank, cpu):
            dist.barrier(cpu)
            blocks_elsewhere()
        problems = run(work, around=lambda joined: joined.awaiting("no answer comes"))
        assert "comes: each of rank 0 and rank 1" in fault_of(problems, "ranks.unanswered")
"""


def test_real_ranks(write, tmp_path):
    variables = os.environ | simulated_variables(PROFILES["h100"].simulated(), SERVER)
    variables |= count_variables(3) | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    variables["GLOO_SOCKET_IFNAME"] = "lo"
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", write(TESTS)]
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert "12 passed" in done.stdout, done.stdout + done.stderr
