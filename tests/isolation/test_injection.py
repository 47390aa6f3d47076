"""An injected fault is seen however fast the server answers. A real GPU can outrun the signal."""

import pytest

FAST_SERVER = """
    import signal, subprocess, psutil
    from pytest_vllm_guard.engine.workloads.injection import inject
    from pytest_vllm_guard.engine.workloads.load import Load
    from pytest_vllm_guard.live.client import RequestFailed
    from pytest_vllm_guard.live.metrics import Metrics

    class Echo:
        '''Answers at once, through a process that can be given a signal.'''
        is_exact, checks, tokens = False, set(), 0
        def __init__(self):
            self.cat = psutil.Popen("cat", stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        def complete(self, prompt, count, seconds):
            try:
                self.cat.stdin.write(b"?")
                (_,) = self.cat.stdout.read(1)
            except (OSError, ValueError):
                raise RequestFailed("no answer") from None
            self.tokens += count
            return [0] * count
        def metrics(self): return Metrics(self.tokens, 0, 0, 0, 0)
        def health(self): return 200
        def find(self, title): return self.cat
        def processes(self): return [self.cat]

    def test_it():
        server = Echo()
        with inject(server, Load(server, 0.3), "cat", signal.{}) as detection:
            assert {!r} in str(detection.symptom)
        server.cat.kill()
"""


@pytest.mark.parametrize(("fault", "symptom"), [("SIGSTOP", "no token"), ("SIGFPE", "no answer")])
def test_a_server_that_answers_before_the_signal(run_pytest, write, fault, symptom):
    write(FAST_SERVER.format(fault, symptom))
    assert run_pytest("--guard").outcomes == {"test_it": "passed"}
