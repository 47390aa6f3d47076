"""`measure` against a scripted server, and `compare` of its records. ci/maintain has real ones."""
# ruff: noqa: F811

import copy
import itertools
import json
import zlib
from types import SimpleNamespace

import pytest

from pytest_vllm_guard.cli import main
from pytest_vllm_guard.hardware.profiles import PROFILES
from pytest_vllm_guard.live.measure.texts import harbour_log
from pytest_vllm_guard.live.measurement import ALONE, IN_A_BATCH
from pytest_vllm_guard.report.comparison import compare
from pytest_vllm_guard.report.measured.verdicts import Tolerances
from pytest_vllm_guard.upgrade.plan import Plan
from tests.support.scripted_server import said, server  # noqa: F401

SECRET = "Zebra quokka"


@pytest.fixture
def measure(server):
    return server.measure


@pytest.fixture
def pair(measure):
    """Two equal records, whose rounds differ by a few per cent."""
    old = measure()
    for level in old.measurement.levels:
        for number, each in enumerate(level.rounds):
            each.first_token_ms = each.per_token_ms = each.tokens_per_second = 100 + number
            each.drafts, each.accepted_drafts = 100, 60 + number
    return old, copy.deepcopy(old)


def shift(record, conditions, nats, start=0, repeats=slice(None)):
    for probe in record.measurement.probes:
        for answer in (each for name in conditions for each in probe.answers[name][repeats]):
            values = answer.prompt_logprobs
            values[start:] = [each - nats for each in values[start:]]


def test_the_fixed_text_never_changes():
    assert zlib.crc32(harbour_log(100_000).encode()) == 979296648


def test_lengths_cross_edges_and_only_a_prefix_hit_shares_a_salt(measure, server):
    probes = measure("--only=answers").measurement.probes
    assert [each.length for each in probes] == [13, 33, 61, 129, 192]
    assert all([len(v) for v in each.answers.values()] == [2, 2, 2] for each in probes)
    assert (
        len({each["cache_salt"] for each in server.requests}) == 5 * (1 + 2 + 2) + 2
    )  # one has company


def test_a_record_is_the_same_as_itself(pair):
    assert said(compare(*pair)) == (0, "")


def test_the_finding_names_the_condition_the_length_and_the_position(pair):
    shift(pair[1], [IN_A_BATCH], 0.5, start=99)
    status, text = said(compare(*pair))
    assert status == 1
    assert text.startswith(
        "answers part in a batch, at 129 tokens: from position 100, in the prompt"
    )
    assert "is allowed (alone they agree)" in text


def test_a_difference_counts_only_beyond_the_floor_and_the_noise(pair):
    old, new = pair
    shift(new, [ALONE, IN_A_BATCH], 0.09)
    assert (compare(old, new).status, compare(old, new, Tolerances(floor=0.05)).status) == (0, 1)
    shift(new, [ALONE, IN_A_BATCH], 0.11)
    assert compare(old, new).status == 1
    shift(old, [IN_A_BATCH], 0.2)
    assert compare(old, new).status == 0
    shift(old, [IN_A_BATCH], 0.2)
    assert said(compare(old, new))[1].startswith("On the old server, answers to one prompt")


def test_a_fault_in_one_repeat_is_no_pass(pair):
    shift(pair[1], [IN_A_BATCH], 2, repeats=slice(1))
    assert compare(*pair).status == 3


@pytest.mark.parametrize(("logprob", "status"), [(-1.02, 0), (-2, 1)], ids=["tie", "wrong draft"])
def test_a_flip_counts_only_if_the_tokens_were_not_tied(pair, logprob, status):
    for record in pair:
        for answer in itertools.chain(*record.measurement.probes[0].answers.values()):
            step = answer.steps[2]
            other = next(each for each in step.logprobs if each != step.token)
            step.logprobs[other] = logprob
            step.token = other if record is pair[1] else step.token
            answer.steps[3].logprobs = {str(id(record)): 0, "z": -9}  # its input now differs
    assert compare(*pair).status == status


@pytest.mark.parametrize(
    ("field", "factors", "status", "text"),
    [
        ("per_token_ms", [2] * 6, 1, "time per token is worse by a factor of 2.00"),
        ("per_token_ms", [1.5] * 6, 3, "which a machine's drift can also do"),
        ("per_token_ms", [1.05] * 6, 0, ""),
        ("per_token_ms", [0.5] * 6, 0, ""),
        ("tokens_per_second", [0.5] * 6, 1, "throughput is worse by a factor of 2.00"),
        ("accepted_drafts", [0.7] * 6, 1, "drafts accepted is worse"),
        ("first_token_ms", [0.4, 2.4] * 3, 3, "too noisy to tell"),
    ],
)
def test_a_loss_of_speed(pair, field, factors, status, text):
    for each, factor in zip(pair[1].measurement.levels[0].rounds, factors, strict=True):
        vars(each)[field] *= factor
    found = said(compare(*pair))
    assert (found[0], text in found[1]) == (status, True)
    assert compare(*pair, Tolerances(slower_percent=150)).status == 0


@pytest.mark.parametrize(
    ("change", "status", "text"),
    [
        (lambda m: m.settings.update(model="other"), 3, "differ in model"),
        (lambda m: m.settings.update(model="/mnt/m/"), 0, ""),
        (lambda m: m.settings.update(max_model_len="9"), 3, "differ in max_model_len"),
        (lambda m: m.probes.pop(), 3, "lacks this prompt"),
        (lambda m: vars(m.probes[0]).update(tokens_hash=""), 1, "gives other tokens"),
        (lambda m: vars(m).update(other_requests=4), 3, "had other traffic"),
        (lambda m: m.shapes["chat"].update(new="string"), 0, ""),
        (lambda m: m.shapes["chat"].update(usage="null"), 1, "from object to null"),
        (
            lambda m: m.shapes["chat"].update(
                {"choices[].t": m.shapes["chat"].pop("choices[].text")}
            ),
            1,
            "`choices[].text` is gone (new beside it: choices[].t)",
        ),
    ],
)
def test_what_else_differs(pair, change, status, text):
    change(pair[1].measurement)
    found = said(compare(*pair))
    assert (found[0], text in found[1]) == (status, True)


def test_the_page_plots_old_against_new(pair, tmp_path):
    paths = [tmp_path / name for name in ("old.json", "new.json")]
    pair[1].measurement.probes[0].name = pair[0].measurement.probes[0].name = "<b>"
    for record, path in zip(pair, paths, strict=True):
        record.write(path)
    assert main(["compare", *map(str, paths), f"--html={tmp_path / 'it.html'}"]) == 0
    page = (tmp_path / "it.html").read_text()
    assert (page.count("<line "), "&lt;b&gt;" in page) == (4 * 2 * 2, True)


@pytest.mark.parametrize(
    ("trouble", "health", "status", "text"),
    [
        (("", 500), 503, 1, "the server died at 33 tokens"),
        (("", 500), 200, 1, "the server failed a request at 33 tokens"),
        ("hang", 200, 1, "the server stalled at 33 tokens"),
        (("", 429), 200, 3, "refused a request at 33 tokens"),
        (("<html>", 200), 200, 3, "not JSON"),
        (({"choices": []}, 200), 200, 3, "a reply lacked"),
    ],
)
def test_trouble_midway_keeps_what_was_measured(
    measure, server, capsys, trouble, health, status, text
):
    server.trouble, server.health = lambda _, number: number == 13 and trouble, health
    measurement = measure(*["--stall-after=3"] * (trouble == "hang"), status=status).measurement
    assert text in capsys.readouterr().out
    assert (len(measurement.shapes), len(measurement.probes[0].answers[ALONE])) == (4, 2)


def test_the_time_is_bounded(measure, server, capsys):
    server.trouble = lambda *_: "hang"
    measure("--max-seconds=2", status=3)
    assert ("the time was up" in capsys.readouterr().out, len(server.requests) <= 1) == (True, True)


def test_no_record_holds_a_prompt(measure, server, tmp_path, capsys):
    lines = [{"prompt": SECRET}, {"body": {"messages": [{"content": SECRET}]}}, SECRET + "!"]
    prompts = tmp_path / "p.jsonl"
    prompts.write_text("\r\n\r\n".join(map(json.dumps, lines)), encoding="utf-16")
    server.trouble = lambda asked, _: asked["prompt"] == list(f"{SECRET}!".encode()) and (
        SECRET,
        400,
    )
    probes = measure("--only=answers", f"--prompts={prompts}", status=3).measurement.probes
    assert [each.name for each in probes[-3:]] == [f"your prompt {n}" for n in (1, 2, 3)]
    written = server.path.read_text() + "".join(capsys.readouterr())
    assert "quokka" not in written
    assert str(list(SECRET.encode()))[1:12] not in written
    assert (
        probes[-3].answers[ALONE][0].steps[0].token != probes[-2].answers[ALONE][0].steps[0].token
    )


@pytest.mark.parametrize(
    ("content", "text"),
    [
        ("", "has no prompt"),
        ("{", ":1 is not JSON"),
        ('\n{"a": 1}', ":2 has no"),
        ('"a"\n' * 101, "limit"),
    ],
    ids=["empty", "broken", "other", "many"],
)
def test_a_bad_file_of_prompts(measure, tmp_path, capsys, content, text):
    (tmp_path / "p").write_text(content)
    measure(f"--prompts={tmp_path / 'p'}", status=2)
    assert text in capsys.readouterr().err


def test_an_upgrade_measures_each_stack_last(tmp_path):
    stack = SimpleNamespace(version="1.0")
    plan = Plan(
        {"new": stack},
        PROFILES["h100"].simulated(),
        "quick",
        None,
        ["--", "a.sh"],
        tmp_path,
        ["--longest=99"],
    )
    record = f"--json={tmp_path / 'new-measure.json'}"
    assert plan.steps("new")[-1].arguments == [
        "measure",
        "--start",
        record,
        "--longest=99",
        "--",
        "a.sh",
    ]


def test_an_upgrade_cannot_measure_a_simulated_gpu(capsys):
    words = [
        "--from=0.1.0",
        "--to=0.2.0",
        "--guard-gpu=sim",
        "--measure",
        "--",
        "vllm",
        "serve",
        "m",
    ]
    assert main(["upgrade", *words]) == 2
    assert "real GPUs" in capsys.readouterr().err


def test_a_fault_in_batches_is_found_though_one_prompt_ran_alone_once(pair):
    shift(pair[1], [IN_A_BATCH], 0.25)
    first = pair[1].measurement.probes[1].answers
    first[IN_A_BATCH][0] = first[ALONE][0]
    assert compare(*pair).status == 1


@pytest.mark.parametrize("part", ["probes", "levels"])
def test_what_only_the_new_record_has_is_a_gap(pair, part):
    vars(pair[0].measurement)[part] = []
    status, text = said(compare(*pair))
    assert (status, text.startswith("The old record")) == (3, True)


def test_two_measurements_that_stopped_alike_are_no_pass(pair):
    for record in pair:
        record.measurement.levels[0].rounds.pop()
    assert compare(*pair).status == 3
