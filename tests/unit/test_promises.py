"""A program written against a release keeps working, and its run records open whole."""

import json
import lzma
from pathlib import Path

import pytest

from pytest_vllm_guard.cli import main
from pytest_vllm_guard.datatypes.cases import AttentionCase
from pytest_vllm_guard.report.record import RunRecord
from tests.support import surface

RELEASES = Path(surface.__file__).with_name("releases")


def each_file(pattern):
    paths = sorted(RELEASES.glob(f"*/{pattern}"))
    return pytest.mark.parametrize("path", paths, ids=lambda p: f"{p.parent.name}/{p.name}")


def lost(old, new, place=""):
    """The places where `new` lacks or changes something that `old` has."""
    if isinstance(old, dict) and isinstance(new, dict):
        pairs = [(name, old[name], new.get(name, "absent")) for name in old]
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        pairs = list(zip(range(len(old)), old, new, strict=True))
    else:
        return [] if old == new else [f"{place}: {old!r} became {new!r}"]
    return [each for name, was, now in pairs for each in lost(was, now, f"{place}/{name}")]


def test_a_loss_is_noticed_and_an_addition_is_not():
    assert lost({"a": [1, {"b": 2}]}, {"a": [1, {"b": 2, "c": 3}], "d": 4}) == []
    assert lost({"a": [1, {"b": 2}]}, {"a": [1, {}]}) == ["/a/1/b: 2 became 'absent'"]


@each_file("names.json")
def test_options_markers_fixtures_commands_and_imports_are_kept(path):
    assert lost(json.loads(path.read_text()), surface.names()) == []


@each_file("*.ids.xz")
def test_node_ids_are_kept(path):
    """They pair an old record's results with a new one's."""
    old = lzma.decompress(path.read_bytes()).decode().splitlines()
    assert len(old) > 2000
    assert set(old) - set(surface.node_ids(path.name.partition(".")[0])) == set()


def test_an_attention_case_keeps_its_id_size_and_facts():
    results = json.loads((RELEASES / "82081ea/kernel.record.json").read_text())["results"]
    for result in results:
        known = AttentionCase.__dataclass_fields__
        fields = {name: value for name, value in result["case"].items() if name in known}
        case = AttentionCase(
            **{k: tuple(v) if k.endswith("lens") else v for k, v in fields.items()}
        )
        assert result["id"].endswith(f"-{case.id}]")
        assert (case.size, lost(result["case"], case.facts())) == (result["size"], [])


@each_file("*.record.json")
def test_a_record_opens_whole(path, tmp_path):
    RunRecord.read(path).write(tmp_path / "again.json")
    again = json.loads((tmp_path / "again.json").read_text())
    assert lost(json.loads(path.read_text()), again) == []


@pytest.mark.parametrize(
    ("words", "status"),
    [
        ("report kernel.record.json", 0),
        ("report engine.record.json", 0),
        ("report check.record.json", 1),
        ("report failing.record.json", 1),
        ("compare kernel.record.json kernel.record.json", 0),
        ("compare engine.record.json engine.record.json", 0),
        ("compare check.record.json check.record.json", 1),
        ("compare kernel.record.json engine.record.json", 1),
        ("report names.json", 2),
        ("triage absent.log", 2),
        ("check", 2),
        ("cache show nothing", 2),
    ],
)
def test_a_commands_exit_code_is_kept(words, status, monkeypatch, tmp_path):
    monkeypatch.chdir(RELEASES / "82081ea")
    reports = [f"--html={tmp_path}/r.html", f"--markdown={tmp_path}/r.md"]
    assert main([*words.split(), *reports * (".record" in words)]) == status


@pytest.mark.parametrize(
    ("words", "status"),
    [
        ("report rehearsal.record.json", 0),
        ("report failed_rehearsal.record.json", 1),
        ("report measure.record.json", 0),
        ("compare rehearsal.record.json rehearsal.record.json", 0),
        ("compare rehearsal.record.json failed_rehearsal.record.json", 1),
        ("compare ../82081ea/check.record.json rehearsal.record.json", 3),
    ],
)
def test_records_of_rehearsals_and_measurements_keep_their_verdicts(words, status, monkeypatch):
    monkeypatch.chdir(RELEASES / "4ad5dd3")
    assert main(words.split()) == status


def test_an_unfinished_run_still_exits_with_3(tmp_path):
    whole = RELEASES / "82081ea/kernel.record.json"
    cut_short = tmp_path / "cut.json"
    cut_short.write_text(json.dumps(json.loads(whole.read_text()) | {"complete": False}))
    assert main(["report", str(cut_short)]) == main(["compare", str(whole), str(cut_short)]) == 3


@pytest.mark.parametrize(
    ("body", "option", "status"),
    [
        ("pass", "--guard", 0),
        ("import os; os.abort()", "--guard", 1),
        ("raise KeyboardInterrupt", "--guard", 2),
        ("pass", "--guard-tier=wide", 4),
        ("pass", "--guard-min-checked=2", 5),
    ],
)
def test_pytests_exit_code_is_kept(run_pytest, write, body, option, status):
    write(f"def test_it(): {body}")
    assert run_pytest(option).status == status
