"""The `rehearse` fixture and the suite's choice of rehearsals, with a small program as engine."""

import json

import pytest

from ci.maintain.suite_runs import CHECKOUT

CONFTEST = """
    import os
    from pytest_vllm_guard.engine import acts, supervisor

    acts.download.fetch_csrc = lambda: None
    supervisor.start_of = lambda *_, **__: supervisor.Start("engine", dict(os.environ), None)
"""
ENGINE = """
    import json, sys
    from flashinfer import prefill

    def main():
        order = json.load(sys.stdin)
        (model, *flags), seed = order["command"]["arguments"], order["seed"]
        judged = [("configuration", "passed", ""), ("memory", "failed", "an estimate")]
        judged += [(flag, "failed", "no such flag") for flag in flags]
        checked = {
            "command": "",
            "judgements": [dict(zip(("subject", "outcome", "text"), each)) for each in judged],
            "settings": {"cascade_attention": True},
            "metrics": ["kept"],
        }
        found = {
            "stages": [{"name": "KV cache"}, {"name": "serve: a shared prefix"}],
            "finished": model in ("sound", "gap", "wrong", "closed"),
            "gaps": ["cuFoo is not modelled"] * (model == "gap"),
            "backends": {"attention": ["FLASHINFER"]},
            "checks": ["launches"],
            "kv_tokens": seed,
        }
        if order["act"] == "miniature":
            found["checks"] = ["numbers"]
            checked["judgements"].pop(1)
            checked["miniature"] = {"compared": 9, "differs": [order["source"]]}
            if model == "wrong":
                finding = {"kind": "check", "summary": "wrong numbers"}
                found["failure"] = {"stage": "the comparison", "finding": finding}
            found["gaps"] += ["a kernel has no contract"] * (model == "closed")
        with open(sys.argv[1], "w") as output:
            json.dump(checked | {"rehearsal": found}, output)
        if order["act"] != "check" and not found["finished"]:
            prefill.paged_run(model)
"""


@pytest.fixture
def run(run_pytest, write, faults, tmp_path):
    write(CONFTEST, "conftest.py")
    write(ENGINE, "engine.py")
    for package in ("vllm", "torch", "flashinfer"):
        write("", f"{package}/__init__.py")
    source = "import faults\ndef paged_run(name): getattr(faults.native, name)()"
    write(source, "flashinfer/prefill.py")
    write("Name: vllm\nVersion: 0.10.2\n", "vllm-0.10.2.dist-info/METADATA")
    variables = {"PYTHONPATH": f"{tmp_path}:{CHECKOUT}"}
    return lambda *words: run_pytest("--guard-gpu=sim", "--guard-seed=7", *words, env=variables)


def test_each_ending_reaches_the_record(run, write):
    write("""
        import pytest

        @pytest.mark.parametrize(
            "model", ["sound", "gap", "site_divide", "site_null", "site_divide --gone"]
        )
        def test_it(rehearse, model):
            assert rehearse(f"vllm serve {model}", only="full").kv_tokens == 7

        def test_nothing(rehearse):
            pass
    """)
    done = run()
    sound, gap, known, new, flag, nothing = done.record["results"]
    assert (sound["outcome"], sound["evidence"]) == ("passed", "rehearsed")
    assert (sound["checks"], sound["rehearsal"]["kv_tokens"]) == (["configuration", "launches"], 7)
    assert (gap["outcome"], gap["evidence"]) == ("not_checked", None)
    assert gap["reason"] == "cuFoo is not modelled"
    assert (known["outcome"], known["known_bug"]) == ("failed", "vllm_27194")
    assert known["finding"]["function"] == "site_divide"
    assert known["case"]["stage"] == ["serve: a shared prefix", "serve"]
    assert (new["outcome"], new["known_bug"], new["finding"]["kind"]) == ("failed", None, "crash")
    assert flag["finding"]["summary"] == "command line: --gone: no such flag"
    assert (flag["known_bug"], nothing["evidence"]) == (None, "host-only")
    assert (done.status, done.record["leaks"]) == (1, [])


def test_both_acts_run_unless_one_is_named(run, write, tmp_path):
    write("", "checkout/csrc/torch_bindings.cpp")
    write("""
        import pytest

        @pytest.mark.parametrize(
            ("model", "only"),
            [("sound", None), ("sound", "miniature"), ("wrong", None), ("closed", None)],
        )
        def test_it(rehearse, model, only):
            manifest = rehearse(f"vllm serve {model}", only=only)
            assert (manifest.kv_tokens, manifest.miniature.compared) == (None if only else 7, 9)
    """)
    both, small, wrong, closed = run("--guard-source=checkout").record["results"]
    assert [(each["outcome"], each["evidence"]) for each in (both, small, wrong, closed)] == [
        *[("passed", "computed")] * 2,
        ("failed", "computed"),
        ("not_checked", None),
    ]
    assert (both["checks"][-1], small["rehearsal"]) == ("numbers", None)
    assert both["miniature"]["differs"] == [str(tmp_path / "checkout/csrc")]
    assert (wrong["case"]["act"], wrong["case"]["stage"]) == (["miniature"], ["the comparison"])
    assert closed["reason"] == "the miniature: a kernel has no contract"
    (closed,) = run("--guard-source=checkout", "-m", "rtx5090", "-k", "closed").record["results"]
    assert closed["reason"].startswith("the miniature: a kernel has no contract; ")
    assert closed["reason"].endswith("try --gpu h100")


@pytest.mark.parametrize(
    ("model", "status"), [("sound", 0), ("gap", 5), ("site_divide", 1), ("wrong", 1), ("closed", 5)]
)
def test_the_users_deployment_keeps_its_manifest_and_must_be_checked(run, write, model, status):
    write("""
        import pytest

        @pytest.mark.guard_rehearsal(deployment=True)
        def test_it(rehearse):
            rehearse()
    """)
    done = run(f"--guard-deployment=vllm serve {model}")
    deployment = done.record["deployments"]["b200"]
    assert (done.status, done.record["results"][0]["of_deployment"]) == (status, True)
    assert (deployment["rehearsal"]["kv_tokens"], deployment["metrics"]) == (7, ["kept"])
    assert deployment["judgements"][1]["outcome"] == "passed"
    assert bool(deployment["miniature"]) == (model != "site_divide")
    assert "Rehearsal on a SIMULATED NVIDIA B200:" in done.output


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("def test_it(rehearse, gpu): pass", "a rehearsal has the GPU to itself"),
        ("@pytest.mark.guard_rehearsal(tier='all')\ndef test_it(rehearse): pass", "takes tier="),
    ],
)
def test_a_misuse_is_named(run, write, source, text):
    write(f"import pytest\n{source}")
    done = run()
    assert (done.status, text in done.output) == (pytest.ExitCode.USAGE_ERROR, True)


def test_which_rehearsals_the_suite_chooses(run_pytest, write):
    def chosen(*options):
        suite = "engine_tests/test_rehearsal.py"
        listed = run_pytest(suite, "--guard-gpu=sim", "--co", "-q", *options, cwd=CHECKOUT).output
        return [line.partition("::")[2] for line in listed.splitlines() if "::" in line]

    assert chosen() == ["test_a_small_dense_model[b200]"]
    assert len(chosen("--guard-tier=full")) == 13
    assert chosen("--guard-tier=full", "-k", "not guard_rehearsal") == []
    record = write(json.dumps({}), "check.json")
    assert chosen(f"--guard-deployment={record}") == ["test_the_deployment[b200]"]
