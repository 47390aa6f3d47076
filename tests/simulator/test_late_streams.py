"""Work that is done late. Each missing wait must show on some seed, and its sound twin on none."""

from tests.simulator.test_miniature_mode import assert_all_pass

TESTS = """
    import pytest, torch, triton, triton.language as tl
    from pytest_vllm_guard.simulator.cuda import ledger, streams

    def outcomes(program, *arguments):
        found = []
        for seed in range(1, 41):
            streams.delay(seed)
            found.append(program(*arguments))
            streams.delay(0)
        assert ledger.take_problems() == ledger.Problems([], [])
        return found

    def ones():
        made = torch.ones(8, device="cuda")
        torch.cuda.synchronize()
        return made

    @triton.jit
    def double(source, out, SIZE: tl.constexpr):
        at = tl.arange(0, SIZE)
        tl.store(out + at, 2 * tl.load(source + at))

    def pinned_buffer_is_reused(waits):
        host = torch.ones(8).pin_memory()
        copied = host.to("cuda", non_blocking=True)
        if waits:
            torch.cuda.current_stream().record_event().synchronize()
        host.zero_()
        return copied.sum().item() == 8

    def result_is_read(waits):
        host = torch.zeros(8).pin_memory().copy_(ones(), non_blocking=True)
        if waits:
            event = torch.cuda.current_stream().record_event()
            while not event.query():
                pass
        return host.sum().item() == 8

    def another_stream_reads(waits):
        x, side = ones(), torch.cuda.Stream()
        double[(1,)](x, x, 8)
        if waits:
            side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            return x.sum().item() == 16

    def another_stream_is_overtaken(waits):
        x, side = ones(), torch.cuda.Stream()
        with torch.cuda.stream(side):
            total = x.sum()
        if waits:
            torch.cuda.current_stream().wait_stream(side)
        x.zero_()
        side.synchronize()
        return total.item() == 8

    def memory_is_given_to_another_tensor(waits):
        torch.cuda.empty_cache()
        x, side = ones(), torch.cuda.Stream()
        with torch.cuda.stream(side):
            total = x.sum()
        if waits:
            x.record_stream(side)
        del x
        torch.zeros(8, device="cuda")
        side.synchronize()
        return total.item() == 8

    def graph_reads_pinned_memory(waits):
        host, x = torch.ones(8).pin_memory(), ones()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            double[(1,)](x.copy_(host, non_blocking=True), x, 8)
        graph.replay()
        if waits:
            torch.cuda.synchronize()
        host.zero_()
        return x.sum().item() == 16

    @pytest.mark.parametrize("program", [
        pinned_buffer_is_reused, result_is_read, another_stream_reads, another_stream_is_overtaken,
        memory_is_given_to_another_tensor, graph_reads_pinned_memory,
    ])
    def test_a_missing_wait(program):
        assert program(False)
        assert all(outcomes(program, True))
        assert not all(racy := outcomes(program, False))
        assert outcomes(program, False) == racy

    def sound_without_a_wait():
        pageable, pinned = torch.ones(8), torch.ones(16).pin_memory()
        copies = [each.to("cuda", non_blocking=True) for each in (pageable, pinned[::2])]
        copies += [pinned[:8].cuda(), ones()[pageable.long()]]
        pageable.zero_(), pinned.zero_()
        total = sum(copies)
        pageable.copy_(total, non_blocking=True)
        pinned[:8].copy_(total + 1)
        return pageable.tolist(), pinned[:8].tolist(), len((total * 2).nonzero())

    def test_what_cuda_finishes_in_its_call_is_never_late():
        assert outcomes(sound_without_a_wait) == [([4] * 8, [5] * 8, 8)] * 40

    def test_a_kernel_has_the_bounds_of_its_launch():
        def program():
            large, kept = torch.ones(1024, device="cuda"), torch.empty(1024, device="cuda")
            double[(1,)](large, large, 1024)
            kept.copy_(large)
            del large
            torch.zeros(2, device="cuda")
            return kept.sum().item() == 2048

        assert all(outcomes(program))
"""


def test_torch_and_triton_with_late_work(write):
    assert_all_pass(write(TESTS), 8)
