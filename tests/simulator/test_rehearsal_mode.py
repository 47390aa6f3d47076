"""The simulated GPU as a rehearsal uses it, under torch and Triton alone."""

import os
import subprocess
import sys

import pytest

from pytest_vllm_guard.hardware.profiles import PROFILES
from pytest_vllm_guard.simulator.environment import simulated_variables
from pytest_vllm_guard.simulator.policy import REHEARSAL

TESTS = """
    import resource, types, pytest, torch, triton, triton.language as tl
    import torch.distributed as dist
    from pytest_vllm_guard.simulator.cuda import execution
    from pytest_vllm_guard.simulator.torch import allowance, host_tensors
    from pytest_vllm_guard.simulator.cuda import ledger, runtime
    from pytest_vllm_guard.simulator.ranks import post

    @pytest.fixture(autouse=True)
    def no_problem_is_left():
        yield
        ledger.take_doubt()
        assert ledger.take_problems() == ledger.Problems([], [])

    def test_memory_is_counted_and_takes_no_ram():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        free, total = torch.cuda.mem_get_info()
        assert total - free == allowance.charged_bytes() > 0
        weights = torch.ones(total // 5 >> 30 << 30, dtype=torch.bfloat16, device="cuda")
        copy = weights * 2
        assert torch.cuda.memory_allocated() == 2 * weights.nbytes > 30 << 30
        with pytest.raises(torch.OutOfMemoryError):
            copy.clone()
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 200_000

    def test_indices_are_computed():
        lengths = torch.tensor([3, 0, 5], device="cuda")
        assert (lengths.cumsum(0) % 4 * 2).tolist() == [6, 6, 0]
        assert (2**lengths).tolist() == [8, 1, 32]
        assert (lengths / 2).tolist() == [1.5, 0, 2.5]
        assert lengths.nonzero().flatten().tolist() == [0, 2]
        table = torch.zeros(1 << 25, dtype=torch.int32, device="cuda")
        table[lengths] = 7
        assert table[:6].tolist() == [7, 0, 0, 7, 0, 7]

    def test_what_is_not_computed_is_zero_and_not_stale():
        torch.full((1 << 17,), -1, dtype=torch.int32, device="cuda")
        assert not torch.ones(1 << 17, device="cuda")[:64].cpu().view(torch.int32).any()

    def test_a_replay_counts_its_launches_and_a_graph_takes_memory():
        x, graph = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
        (x + 1).sin()
        charged = allowance.charged_bytes()
        with torch.cuda.graph(graph):
            (x + 1).sin()
        assert allowance.charged_bytes() > charged
        before = ledger.count_launches()
        graph.replay()
        assert ledger.count_launches() == before + 2

    @triton.jit
    def count(out, SIZE: tl.constexpr):
        tl.store(out + tl.arange(0, SIZE), tl.arange(0, SIZE))

    def test_a_kernel_that_stores_integers_is_executed_outside_the_cache():
        out = torch.zeros(4, dtype=torch.int32, device="cuda")
        count[(1,)](out, 4)
        assert out.tolist() == [0, 1, 2, 3]
        assert ledger.tally()[ledger.Kernel("count", "Triton", "executed")] == 1
        assert ledger.take_compiled() == ["count"]
        execution.withhold(out.zero_().data_ptr(), out.nbytes)
        count[(1,)](out, 4)
        assert out.tolist() == [0, 0, 0, 0]
        execution.withhold(out.data_ptr(), 0)  # the next test gets this memory

    @triton.jit
    def spread(out, setting, SIZE: tl.constexpr):
        tl.store(out + tl.arange(0, SIZE), tl.load(setting))

    @triton.jit
    def pick(token, logits, SIZE: tl.constexpr):
        tl.store(token, 5 + tl.argmax(tl.load(logits + tl.arange(0, SIZE)), 0))

    def test_light_kernels_run_whatever_the_vocabulary():
        out, logits = torch.zeros(4, device="cuda"), torch.zeros(2, 1 << 17, device="cuda")
        spread[(1,)](out, torch.tensor([0.5], device="cuda"), 4)
        assert out.tolist() == [0.5] * 4
        token = torch.full((1,), -1, device="cuda")
        pick[(1,)](token, logits, 2)
        assert (token.item(), ledger.take_doubt()) == (5, None)
        pick[(1,)](token.fill_(-1), logits, 1024)
        assert token.item() == -1 and "the kernel pick" in ledger.take_doubt()
        assert (token.fill_(3).item(), ledger.take_doubt()) == (3, None)

    @triton.jit
    def advance(counter, seen, SIZE: tl.constexpr):
        before = tl.load(counter)
        tl.store(counter, before + 1)
        tl.store(seen + tl.arange(0, SIZE), before)

    def test_every_warp_reads_a_counter_before_it_is_advanced():
        counter, seen = torch.full((1,), 7, device="cuda"), torch.full((128,), 0, device="cuda")
        advance[(1,)](counter, seen, 128)
        assert (counter.item(), set(seen.tolist())) == (8, {7})

    @triton.jit
    def stray(token, logits):
        tl.store(token, tl.load(logits + (1 << 40)).to(tl.int64))

    def test_a_kernel_that_met_a_fault_casts_doubt():
        stray[(1,)](torch.full((1,), -1, device="cuda"), torch.zeros(2, device="cuda"))
        assert ledger.take_problems().gaps == [] and "the kernel stray" in ledger.take_doubt()

    @pytest.mark.parametrize("read", [torch.Tensor.tolist, torch.nonzero, lambda x: bool(x[0])])
    def test_a_value_that_was_not_computed_is_followed_to_the_host(read):
        pixels = torch.ones(2, 1 << 17).cuda()
        is_bright = pixels[:, :4].sum(1) > 0
        read((pixels @ pixels.T).argmax(1) + pixels.argmax(1))  # a model's numbers may be any
        read(pixels.isnan().any(1) | pixels.isinf().any(1))
        assert ledger.take_doubt() is None
        read(is_bright)
        assert "torch's copy_ of 262,144 elements" in ledger.take_doubt()

    def test_large_tensors_on_the_host_take_no_ram():
        class Worker:
            def load_model(self):
                return torch.empty(1 << 30).uniform_(), torch.zeros(8).uniform_(1, 2)
            def init_device(self):
                assert torch.zeros is torch._C._VariableFunctions.zeros  # as Dynamo knows it
                return [torch.zeros(4, 1 << 28, pin_memory=each) for each in (False, True)]
            initialize_from_config = init_device

        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        host_tensors.install_in_worker(types.SimpleNamespace(Worker=Worker))
        assert Worker().load_model()[1].all()
        for table in Worker().init_device():
            assert table.shape == (4, 1 << 28) and not table[:, :9].any()
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 200_000

    def test_absent_ranks_answer_as_this_one():
        dist.init_process_group("nccl", world_size=4, rank=0)
        table = torch.tensor([[7, 0, 0, 0], [2, 0, 0, 0]])
        dist.all_reduce(table)
        assert table.tolist() == [[7] * 4, [2] * 4]
        with pytest.raises(Exception, match="waits to hear from rank 1"):
            dist.recv(table, 1)
        assert len(ledger.take_problems().gaps) == 1
        dist.all_reduce(flags := torch.tensor([1, 0, 0, 0]), dist.ReduceOp.MAX)
        assert flags.tolist() == [1, 0, 0, 0]
        dist.all_gather_object(gathered := [None] * 4, "ours")
        dist.broadcast_object_list(["a handle"], 0)
        dist.broadcast_object_list(theirs := [None], 3)
        assert (gathered, theirs) == (["ours"] * 4, ["a handle"])

    def test_torchs_calls_and_nccls_pass_one_point():
        from ctypes import CFUNCTYPE, Structure, byref, c_char, c_char_p, c_size_t, c_void_p
        class Id(Structure): _fields_ = [("name", c_char * 128)]
        seen, cuda, ours, peers = [], runtime.library(), Id(), c_void_p()
        watch = CFUNCTYPE(None, c_char_p, c_char_p, c_size_t)(lambda *call: seen.append(call))
        group, x = dist.new_group([0, 1], backend="nccl"), torch.ones(8, device="cuda")
        cuda.ncclGetUniqueId(byref(ours)), cuda.ncclCommInitRank(byref(peers), 2, ours, 0)
        cuda.guard_watch_collectives(watch)
        charges = [allowance.charged_bytes()]
        for _ in range(2):
            dist.all_reduce(x, group=group)
            charges.append(allowance.charged_bytes())
        torch.ops._c10d_functional.all_reduce_(x, "sum", group.group_name)  # as compiled code does
        cuda.ncclSend(None, c_size_t(3), 7, 1, peers, None)
        cuda.guard_watch_collectives(None)
        torchs = (group.group_name.encode(), b"allreduce_", 32)
        assert seen == [torchs] * 3 + [(ours.name, b"ncclSend", 12)]
        assert charges[0] < charges[1] == charges[2]

    def test_present_ranks_hear_each_other():
        sent, inbox, members = [], [], (0, 1, 2, 3)
        post.use_post(types.SimpleNamespace(
            ranks=[0, 2], send=lambda *letter: sent.append(letter), receive=lambda: inbox.pop(0)))
        inbox += [((2, members), (1, b"b")), ((2, members), (2, b"cc"))]
        outputs = [torch.zeros(1, dtype=torch.uint8) for _ in members]
        dist.all_gather(outputs, torch.tensor([ord("a")], dtype=torch.uint8))
        assert bytes(map(int, outputs)) == b"aaba" and sent == [(2, ((0, members), (1, b"a")))]
        with pytest.raises(AssertionError, match="rank 2 sent 2 bytes, and rank 0 awaited 1"):
            dist.recv(outputs[0], 2)

    def unjoined(x):
        (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x.add_(1)

    @pytest.mark.parametrize(
        "work, words", [(torch.Tensor.item, "cudaStreamSynchronize while"), (unjoined, "unjoined")]
    )
    def test_what_cuda_refuses_in_a_capture(work, words):
        x, graph = torch.ones(1, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()
            with pytest.raises(RuntimeError):
                try:
                    work(x)
                finally:
                    graph.capture_end()
        assert words in ledger.take_problems().faults[0].message
"""


# torch has no code for the L40S's own architecture, so it runs that of an older one.
@pytest.mark.parametrize("gpu", ["h100", "l40s"])
def test_torch_and_triton_in_a_rehearsal(write, tmp_path, gpu):
    variables = {**os.environ, **simulated_variables(PROFILES[gpu].simulated(), REHEARSAL)}
    command = [sys.executable, "-m", "pytest", "-q", write(TESTS)]
    variables["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert "17 passed" in done.stdout, done.stdout + done.stderr
    assert done.returncode == 0
