"""A file of several roles is judged for each, with one exit code."""

import json

import pytest

from pytest_vllm_guard.cli import main
from pytest_vllm_guard.deployment.commands import from_text
from pytest_vllm_guard.deployment.roles import NoServerChosen, SeveralRoles
from pytest_vllm_guard.engine import supervisor
from pytest_vllm_guard.engine.judgements import Deployment, Judgement
from pytest_vllm_guard.report.record import RunRecord
from tests.unit.test_platforms import IMAGE, resource


def manifests(**models):
    """A model's name is also how its check ends."""
    containers = ({"name": "vllm", "image": IMAGE, "args": [each]} for each in models.values())
    pods = (
        resource("Pod", {"containers": [c]}, n) for n, c in zip(models, containers, strict=True)
    )
    return "\n---\n".join(map(json.dumps, pods))


@pytest.fixture
def check(tmp_path, monkeypatch):
    def judge(command, gpu, _):
        judged.append(outcome := command.arguments[0])
        judgements = [Judgement("model", "passed"), Judgement("configuration", outcome, "why")]
        return Deployment(str(command), gpu.gpu_class, judgements=judgements)

    def check(*words, **models):
        (tmp_path / "k.yaml").write_text(manifests(**models))
        return main(["check", "--guard-gpu=sim", *words, "k.yaml"])

    judged = check.judged = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(supervisor, "check", judge)
    return check


@pytest.mark.parametrize(
    ("first", "second", "status"),
    [
        ("passed", "not_checked", 3),
        ("failed", "not_checked", 1),
        ("$(UNSET)", "not_checked", 2),
        ("$(UNSET)", "failed", 1),
    ],
)
def test_the_exit_code_is_the_worst(check, first, second, status):
    assert check(prefill=first, decode=second) == status
    assert check.judged[-1] == second


def test_each_role_has_its_own_files_and_the_named_ones_sum_up(check, tmp_path, capsys):
    outputs = "--json=run.json", "--markdown=run.md", "--html=run.html"
    assert check(*outputs, prefill="passed", twin="passed", decode="failed") == 1
    assert check.judged == ["passed", "failed"]
    records = [RunRecord.read(tmp_path / f"run.{each}.json") for each in ("prefill", "decode")]
    assert [(each.exit_status, each.arguments[1]) for each in records] == [
        (0, "--server=1"), (1, "--server=2")
    ]  # fmt: skip
    headline = "Failed: decode. No problem found: prefill."
    for text in (capsys.readouterr().out, (tmp_path / "run.html").read_text()):
        assert headline in text
    assert "SIMULATED" in (tmp_path / "run.md").read_text().partition("Role decode")[2]
    assert (tmp_path / "run.decode.md").exists()
    assert check(*outputs, prefill="passed", decode="$(UNSET)") == 2
    assert not (tmp_path / "run.decode.json").exists()


def test_one_role_can_still_be_chosen(check, tmp_path):
    assert check("--server=prefill", "--json=run.json", prefill="passed", decode="failed") == 0
    assert (check.judged, (tmp_path / "run.json").exists()) == (["passed"], True)


def test_records_cannot_share_a_stream(check):
    assert (check("--json=/dev/stdout", a="passed", b="failed"), check.judged) == (2, [])


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("vllm serve a & vllm serve b", ["server-1", "server-2"]),
        ("vllm serve a --port 1 & vllm serve a --port 2 & vllm serve b", ["server-1", "server-3"]),
        (f"docker run --name ../A {IMAGE} a; docker run --name a {IMAGE} b", ["A-1", "a-2"]),
    ],
)
def test_names_are_unique_and_fit_for_files(text, names):
    with pytest.raises(SeveralRoles) as raised:
        from_text(text)
    assert [each.name for each in raised.value.roles] == names


def test_ranks_are_one_role_and_very_many_roles_are_only_listed():
    ranks = "".join(f"vllm serve m --data-parallel-rank={each} &\n" for each in range(30))
    assert "stands for 30 servers" in from_text(ranks).assumptions[-1]
    with pytest.raises(NoServerChosen, match="and 10 more") as raised:
        from_text(ranks.replace("data-parallel-rank", "seed"))
    assert not isinstance(raised.value, SeveralRoles)
