"""How `upgrade` seeks a way round, and its bug report. Each test plays vLLM with a function."""

import json
import shlex
from dataclasses import replace
from pathlib import Path

import msgspec
import pytest

from pytest_vllm_guard.cli import main, upgrade
from pytest_vllm_guard.core.findings import Finding
from pytest_vllm_guard.datatypes.errors import Symptom
from pytest_vllm_guard.deployment import commands
from pytest_vllm_guard.deployment.description import ServeCommand
from pytest_vllm_guard.engine.judgements import Deployment, Judgement, LayerKind
from pytest_vllm_guard.engine.manifest import (
    LOAD,
    Failure,
    KernelUse,
    Miniature,
    Rehearsal,
    Stage,
)
from pytest_vllm_guard.hardware.profiles import PROFILES
from pytest_vllm_guard.report.record import RunRecord
from pytest_vllm_guard.report.rehearsal_records import record_of_rehearsal
from pytest_vllm_guard.upgrade import attempts, plan, runner, stacks
from pytest_vllm_guard.upgrade.way_round.options import Options

STAGES = ["configuration", "load", "profile", "KV cache", "warm-up", "serve: a"]
FLAGS = [
    *("--attention-backend", "--moe-backend", "--compilation-config", "--enforce-eager"),
    *("--gpu-memory-utilization", "--max-num-seqs", "--max-model-len", "--no-async-scheduling"),
]
SETTINGS = {
    "gpu_memory_utilization": 0.9,
    "max_num_seqs": 256,
    "max_model_len": 8192,
    "cuda_graphs": "FULL",
    "async_scheduling": True,
}
SCRIPT = "vllm serve org/model --seed 1 --port 9 --kv-cache-dtype fp8"
IN_ATTENTION, IN_THE_EXPERTS = "vllm/v1/attention/ops/a.py", "vllm/layers/fused_moe/a.py"


def passes(kv_tokens=1000, backend="FLASH_ATTN", settings=None, **fields):
    run = Rehearsal([*map(Stage, STAGES)], finished=True, kv_tokens=kv_tokens, **fields)
    found = Deployment("", "h100", [Judgement("configuration", "passed")], rehearsal=run)
    found.flag_defaults, found.settings = dict.fromkeys(FLAGS, ""), SETTINGS | (settings or {})
    found.layers = [LayerKind("full attention", backend, True, head_size=128)]
    return found


def fails(error="KeyError: 1", file="vllm/a.py", stage="warm-up", **fields):
    found = passes(None, **fields)
    run = found.rehearsal
    run.stages, run.finished = run.stages[: STAGES.index(stage) + 1], False
    trace = f'Traceback (most recent call last):\n  File "{file}", line 1, in f\n{error}'
    run.failure = Failure(stage, Finding("exception", error, f"{file} in f"), trace)
    return found


def with_miniature(compared=50, wrong_in=None, **fields):
    run = Rehearsal([Stage("serve: a")], finished=not wrong_in, checks=["progress"])
    run.failure = wrong_in and Failure(wrong_in, Finding.of("check", Symptom("no", "wrong")))
    return replace(passes(), miniature=Miniature(run, compared=compared, **fields))


class Upgrade:
    """Runs the command, and keeps the command line and our options of each try."""

    def __init__(self, monkeypatch, write):
        self.tries, self.interrupts_after, self._write = [], None, write
        monkeypatch.setattr(runner, "run_steps", self._play)
        monkeypatch.setattr(attempts, "run_steps", self._play)

    def __call__(self, new, *words, script=SCRIPT, old=None):
        self._write(script, "serve.sh")
        self._new, self._old = new, old or passes()
        options = ["--from=1.0", "--to=2.0", "--guard-gpu=sim", "--gpu=h100", "--out=out"]
        self.status = main(["upgrade", *options, *words, "serve.sh"])
        return RunRecord.read(Path("out/new.json")).way_round if self.status != 2 else None

    def _play(self, steps, *_, **__):
        for step in (each for each in steps if not each.is_done()):
            record = replace(RunRecord.begin([], "quick"), complete=True)
            if step.arguments[0] == "rehearse":
                found = self._old if step.stack.version == "1.0" else self._on_the_new(step)
                record = record_of_rehearsal(found, PROFILES["h100"].simulated(), step.arguments)
            replace(record, stack={"vllm": step.stack.version}).write(step.path)

    def _on_the_new(self, step):
        ours = dict(word.partition("=")[::2] for word in step.arguments)
        command = commands.from_file(Path("serve.sh"))
        if path := ours.get("--changed-command"):
            if len(self.tries) == self.interrupts_after:
                raise KeyboardInterrupt
            command = msgspec.json.decode(Path(path).read_bytes(), type=ServeCommand)
        line = " ".join([*map("=".join, command.variables.items()), *command.arguments])
        self.tries += [(line, ours)] if path else []
        return self._new(line)

    @property
    def report(self):
        return Path("out/bug-report.md").read_text()


@pytest.fixture
def run(monkeypatch, tmp_path, write):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(stacks, "prepare", lambda it, *_: stacks.Stack(Path("py"), it, tmp_path))
    monkeypatch.setattr(stacks.Stack, "state", property(lambda stack: stack.version))
    monkeypatch.setattr(plan, "state_of_ours", lambda: "the same")
    monkeypatch.setattr(upgrade.signal, "signal", lambda *_: None)
    return Upgrade(monkeypatch, write)


def needs_fp8(line):
    return fails(file=IN_ATTENTION) if "fp8" in line else passes(600)


def test_the_smallest_change_that_passes_is_shown_everywhere_with_its_cost(run, capsys):
    search = run(lambda line: passes(900) if "FLASHINFER" in line else needs_fp8(line))
    assert [(str(each), each.outcome) for each in search.changes] == [
        ("set --attention-backend TRITON_ATTN", "fails"),
        ("set --attention-backend FLASHINFER", "passes"),
    ]
    assert run.status == 1
    shown = [
        capsys.readouterr().out,
        *(Path("out", e).read_text() for e in ("summary.md", "report.html")),
    ]
    for words in (["compare", "out/old.json", "out/new.json"], ["report", "out/new.json"]):
        assert main(words) == 1
        shown.append(capsys.readouterr().out)
    for text in (" ".join(each.split()) for each in (*shown, run.report)):
        assert "set --attention-backend FLASHINFER" in text
        assert "900 tokens: 100 fewer than the old stack" in text
        assert "on a SIMULATED NVIDIA H100 80GB HBM3. No numbers were checked. The suites" in text


def test_a_dropped_feature_is_named(run):
    found = run(needs_fp8).found
    assert str(found) == "remove --kv-cache-dtype"
    assert found.drops == "the data type that you chose for the KV cache"


def test_the_cost_is_unknown_if_the_old_stack_failed_too(run, capsys):
    run(needs_fp8, old=fails(file=IN_ATTENTION))
    assert "600 tokens. The cost is unknown" in capsys.readouterr().out
    assert "the deployment fails in the same way on this stack" in run.report


@pytest.mark.parametrize(
    ("failure", "first"),
    [
        (fails("RuntimeError: CUDA out of memory"), "set --gpu-memory-utilization 0.88"),
        (fails("RuntimeError: CUDA out of memory", stage="profile"), "set --max-num-seqs 128"),
        (fails("No available memory for the cache blocks"), "set --gpu-memory-utilization 0.92"),
        (
            fails(file=IN_THE_EXPERTS, backends={"moe": ["TritonExperts"]}),
            "set --moe-backend marlin",
        ),
        (fails(file="torch/_dynamo/a.py", stage="profile"), "set --enforce-eager"),
        (fails("ValueError: kv_cache_dtype is wrong"), "remove --kv-cache-dtype"),
        (fails(file="vllm/utils/open_port.py"), "remove --port"),
        (fails(file="/port/site-packages/vllm/moe.py"), "set --moe-backend triton"),
        (fails(file="/port/pytest_vllm_guard/moe.py"), "set --attention-backend TRITON_ATTN"),
        (fails(backend="FLASHINFER"), "set --attention-backend FLASH_ATTN"),
        (fails(settings={"max_num_seqs": 1024}), "set --max-num-seqs 256"),
        (
            fails(file="flashinfer/comm/allreduce.py"),
            "set --compilation-config.pass_config.fuse_allreduce_rms=false",
        ),
    ],
)
def test_the_first_change_suits_the_failure(run, failure, first):
    assert str(run(lambda _: failure, "--ways-round=1").changes[0]) == first


def test_only_what_the_new_release_has_is_set(run):
    failure = replace(fails(file=IN_ATTENTION), flag_defaults={"--enforce-eager": ""})
    added = [word for each in run(lambda _: failure).changes for word in each.added]
    assert added == ["--enforce-eager"]


def test_shrinking_finds_the_flag_that_nothing_pointed_to(run):
    script = "export VLLM_A=1 VLLM_B=2\nvllm serve org/model --a 1 --b --c=3 --d 4"
    search = run(lambda line: fails() if "VLLM_B" in line else passes(), script=script)
    assert "```sh\nVLLM_B=2 vllm serve org/model\n```" in run.report
    assert "Each that is left was once taken away" in run.report
    assert [str(each) for each in search.changes][-1] == "remove VLLM_B"
    assert search.found.drops == "what VLLM_B sets"


def test_a_command_that_fails_otherwise_is_not_the_smallest(run):
    run(lambda line: fails() if "--seed" in line else fails("TypeError"))
    assert "```sh\nvllm serve org/model --seed 1\n```" in run.report


def test_no_key_is_taken_away_as_a_way_round(run):
    script = "vllm serve org/model --api-key 0123456789abcdef"
    assert not run(lambda line: fails() if "--api-key" in line else passes(), script=script).found


@pytest.mark.parametrize(
    ("old", "changed", "why"),
    [
        (passes(), fails("TypeError", stage="serve: a"), "TypeError"),
        (passes(), passes(gaps=["no host code"], gap_codes=["unaudited"]), "no host code"),
        (passes(checkpoint="headers"), passes(), "the checkpoint's headers"),
        (passes(checks=["invariants"]), passes(), "'invariants'"),
        (passes(), passes(kernels=[KernelUse("moe_gemm", 1, "listed")]), "only listed"),
        (with_miniature(), with_miniature(wrong_in="serve: a"), "in the miniature"),
        (with_miniature(), with_miniature(compared=0), "The miniature"),
        (with_miniature(), passes(), "no longer compared"),
    ],
)
def test_what_only_gets_past_the_failure_or_hides_it_is_no_way_round(
    run, old, changed, why, capsys
):
    search = run(lambda line: changed if "triton" in line else fails(file=IN_THE_EXPERTS), old=old)
    assert not search.found
    assert why in search.changes[0].why
    shown = capsys.readouterr().out
    assert "None of the changes that were tried passed" in shown
    assert "set --moe-backend triton: " in shown


def test_a_gap_that_the_old_stack_had_is_named_and_no_obstacle(run):
    gap = passes(gaps=["no host code"], gap_codes=["unaudited"])
    search = run(lambda line: gap if "triton" in line else fails(file=IN_THE_EXPERTS), old=gap)
    assert search.found.gaps == ["no host code"]


def test_kernels_that_were_only_listed_before_may_give_way_to_others_that_are(run):
    was, now = ([KernelUse(name, 1, "listed")] for name in ("moe_a", "moe_b"))
    failure = fails(file=IN_THE_EXPERTS, kernels=was)
    search = run(lambda line: passes(kernels=now) if "triton" in line else failure)
    assert search.found.gaps == ["These kernels for MoE were only listed: moe_b"]


def test_a_miniature_is_screened_and_its_diagnosis_is_used(run, capsys):
    wrong = with_miniature(wrong_in="serve: a", without={"graphs": "passes"})
    search = run(lambda line: with_miniature() if "=NONE" in line else wrong, old=with_miniature())
    assert (len(search.changes), search.found.drops) == (1, "CUDA graphs")
    assert [ours.get("--only") for _, ours in run.tries[:2]] == ["miniature", None]
    assert "its miniature's numbers held" in " ".join(capsys.readouterr().out.split())


def test_a_pass_proves_nothing_where_timing_decides(run):
    search = run(lambda _: with_miniature(wrong_in=f"serve: {LOAD}"))
    assert (search.limit, run.tries) == ("timing", [])


def test_a_rejected_variable_gives_its_value_to_its_successor_and_is_no_bug(run):
    def new(line):
        found = passes()
        for name, code in (("VLLM_ATTENTION_BACKEND", "variable"), ("--swap-space", "flag")):
            found.judgements += [Judgement(name, "failed", "gone", f"unknown_{code}")] * (
                name in line
            )
        return found

    script = "VLLM_ATTENTION_BACKEND=TRITON_ATTN vllm serve org/model --swap-space 4"
    found = run(new, script=script).found
    assert str(found) == (
        "remove VLLM_ATTENTION_BACKEND, --swap-space, and set --attention-backend TRITON_ATTN"
    )
    assert found.drops == "the effect of --swap-space"
    assert not Path("out/bug-report.md").exists()


@pytest.mark.parametrize(
    ("words", "tries", "limit"),
    [
        (["--ways-round=0"], 0, "off"),
        (["--ways-round=1"], 2, "tries"),
        (["--ways-round-minutes=1e-12"], 0, "time"),
    ],
)
def test_the_search_is_bounded_and_there_is_a_report_all_the_same(run, words, tries, limit):
    assert (run(needs_fp8, *words).limit, len(run.tries), run.status) == (limit, tries, 1)
    assert "--kv-cache-dtype fp8" in run.report
    assert ("It may not need all that it has" in run.report) == (not tries or limit == "tries")


def test_an_interrupted_search_goes_on_and_repeats_no_try(run):
    run.interrupts_after = 2
    assert (run(needs_fp8).limit, run.status) == ("interrupted", 130)
    assert not Path("out/bug-report.md").exists()
    run.interrupts_after = None
    assert run(needs_fp8).found
    assert len(run.tries) == len({line for line, _ in run.tries})
    assert not [*Path("out").glob("earlier-*"), *Path("out").glob("unfinished")]


def test_no_stale_bug_report_stays(run):
    run(needs_fp8)
    report = run.report
    assert run(lambda _: passes()) is None
    assert not Path("out/bug-report.md").exists()
    assert Path("out/earlier-1/bug-report.md").read_text() == report


@pytest.mark.parametrize("name", ["bug-report.md", "new-trial.json", "new-trial.log"])
def test_a_file_of_the_users_is_kept(run, write, name):
    write("mine", f"out/{name}")
    run(needs_fp8)
    assert (run.status, Path("out", name).read_text()) == (2, "mine")


SECRETS = [
    f"s3cr3t{word}0123456789" for word in ("flag", "variable", "json", "url", "query", "yaml")
]
PRIVATE = ["acme", "ACME", "10.1.2.3", "alice", "payroll"]


@pytest.mark.parametrize("tries", [0, 8])
def test_the_report_has_no_secret_and_nothing_private(run, write, tmp_path, tries):
    flag, variable, in_json, url, query, in_yaml = SECRETS
    connector = {"kv_ip": "db.acme.internal", "extra": {"password": in_json, "in": "acme"}}
    write(f"hf-token: {in_yaml}\nchat-template: /home/alice/t.jinja", "acme.yaml")
    words = [
        *("/srv/acme-7b", "--api-key", flag, "--served-model-name", "acme/chat", "payroll", "vllm"),
        *(
            "--kv-transfer-config",
            json.dumps(connector),
            "--host=10.1.2.3",
            "--config",
            "acme.yaml",
        ),
        *("--otlp-traces-endpoint", f"https://alice:{url}@otel.acme.com/v1?token={query}"),
        *("--lora-modules", "ACME=/srv/payroll/lora", "-sc.model", "org/draft", "-tp", "2"),
    ]
    variables = f"VLLM_API_KEY={variable} VLLM_CACHE_ROOT=/home/alice/c HF_HOME=/mnt/acme"
    variables += " PYTORCH_ALLOC_CONF=a:1"
    error = (
        f"KeyError: payroll of acme-7b at otel.acme.com, tcp://10.1.2.3:5, 10.1.2.3 {flag} {url} "
        f"in '/home/alice/x.bin' and /mnt/acme/hub, transformers_modules/acme_7b/m.py ``` @all"
    )
    failure = fails(error, "/home/alice/venv/site-packages/vllm/a.py")
    script = f"{variables} vllm serve {shlex.join(words)}"
    search = run(lambda _: failure, f"--ways-round={tries}", script=script)
    report = run.report
    assert [each for each in (*SECRETS, *PRIVATE, str(tmp_path)) if each in report] == []
    assert 'File "vllm/a.py", line 1' in report
    assert report.count("````text") == 2  # the error and its stack stay text
    assert ("-sc.model org/draft -tp 2" in report) == (not tries)
    assert ("PYTORCH_ALLOC_CONF=a:1" in report) == (not tries)
    written = repr([search, [ours for _, ours in run.tries]])
    assert [each for each in SECRETS if each in written] == []


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("m", "m --compilation-config.a.b=false"),
        (
            """m -cc '{"mode": 3}' -x""",
            """m -x --compilation-config '{"mode": 3, "a": {"b": false}}'""",
        ),
        (
            "m -cc.a.c=1 -cc.l+ x,y",
            """m --compilation-config '{"a": {"c": 1, "b": false}, "l": ["x", "y"]}'""",
        ),
    ],
)
def test_a_field_is_set_beside_those_that_the_flag_has(given, expected):
    options = Options.of(ServeCommand(shlex.split(given), "/"))
    assert str(options.having("--compilation-config.a.b=false")) == f"vllm serve {expected}"


def test_flags_are_known_by_any_spelling_and_within_vllms_yaml(write, tmp_path):
    write("model: m\ntensor_parallel_size: 4\na: [1, 2]\nb: false\nc: false\nd: true", "v.yaml")
    words = ["--config", "v.yaml", "-tp=2", "-O3", "--max-model-len", "-1"]
    options = Options.of(ServeCommand(words, str(tmp_path)), ["--no-b"])
    fewer = options.without(["--tensor-parallel-size", "-O"])
    assert str(fewer) == "vllm serve m --a 1 2 --no-b --d --max-model-len -1"


@pytest.mark.parametrize(
    "words", ["--a 1 m --b", "--b m --a=1", "--b --a=1 m", "--ids 1 2 --a 1 m"]
)
def test_a_model_that_follows_a_flag_stays_when_that_flag_goes(words):
    options = Options.of(ServeCommand(words.split(), "/"), known=["--no-b"])
    assert str(options.without(["--a", "--b", "--ids"])) == "vllm serve m"


def test_the_last_try_goes_to_a_removal_that_got_past_the_failure(run, capsys):
    script = "vllm serve org/model --enable-lora"
    search = run(
        lambda line: fails() if "lora" in line else passes(), "--ways-round=2", script=script
    )
    assert [each.outcome for each in search.changes] == ["fails", "passes"]
    assert "Take the way round below, or stay on vllm 1.0." in capsys.readouterr().out


def test_the_report_names_the_variables_of_the_shell_that_vllm_got(run, monkeypatch):
    for name, value in {"VLLM_A": "1", "VLLM_B": "/acme/b", "VLLM_API_KEY": SECRETS[0]}.items():
        monkeypatch.setenv(name, value)
    run(
        lambda _: replace(fails(), known_variables=["VLLM_A", "VLLM_B", "VLLM_API_KEY"]),
        "--ways-round=0",
    )
    assert "set: VLLM_A=1\nAlso set: VLLM_API_KEY=HIDDEN\nAlso set: VLLM_B=YOUR_B\n" in run.report
