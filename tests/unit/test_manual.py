"""The manual says what the product does. tests/long runs its commands."""

import dataclasses
import json
import re
from typing import get_args, get_type_hints

import pytest
from packaging.version import Version

from ci.maintain import pages, support_window
from ci.maintain.suite_runs import CHECKOUT
from pytest_vllm_guard.core.cache import PARTS
from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.core.evidence import KINDS, Check, Place
from pytest_vllm_guard.core.toml import read_toml
from pytest_vllm_guard.known_bugs import KnownBug
from pytest_vllm_guard.report.record import RunRecord
from pytest_vllm_guard.triage.families import FAMILIES

PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]
MANUAL = "\n".join(page.read_text() for page in PAGES)
NAMES = set(re.findall(r"[\w-]+", " ".join(re.findall(r"(?s)```.*?```|`.*?`", MANUAL))))
NIGHTLY = "ci/workflows/nightly.yml"


def text_of(name):
    return (CHECKOUT / name).read_text()


def fields_within(kind):
    """Yields the name of each field of a data class, and of those that it holds."""
    for each in get_args(kind):
        yield from fields_within(each)
    if dataclasses.is_dataclass(kind):
        for name, held in get_type_hints(kind).items():
            yield from (name, *fields_within(held))


def test_the_manual_is_short():
    assert len(PAGES) <= 15
    assert len(MANUAL.split()) <= 20_000


def test_the_generated_pages_are_current():
    stale = [path.name for path, text in pages.generated().items() if path.read_text() != text]
    assert stale == [], "run python -m ci.maintain.pages"


def test_the_template_of_a_bug_loads():
    fields = read_toml(CHECKOUT / "ci/maintain/known_bug_template.toml")
    assert KnownBug("it", **fields).log["family"] in FAMILIES


def test_every_promised_name_is_described():
    promised = json.loads(text_of("tests/support/releases/4ad5dd3/names.json"))
    names = [*promised["options"], *(each.partition("(")[0] for each in promised["markers"])]
    names += [each for each in promised["fixtures"] if each != "guard_running"]  # it is internal
    for owner, members in (promised["commands"] | promised["imports"]).items():
        names += [owner.rpartition(".")[2], *members.keys() - {"-h", "--help"}]
    assert [name for name in names if name not in NAMES] == []


def test_every_field_and_value_of_a_record_is_described():
    names = [*fields_within(RunRecord), *KINDS, *get_args(Check), *get_args(Place), *FAMILIES]
    assert [name for name in dict.fromkeys(names) if name not in NAMES] == []


def test_ci_pins_the_newest_supported_release_and_the_nightly_template_does_not():
    (pinned,) = re.findall(r"NEWEST_STACK=(\S+)", text_of(".ci/run"))
    assert pinned == f"vllm-{max(map(Version, support_window.RELEASES))}"
    assert "pip install --upgrade vllm " in text_of(NIGHTLY)


def test_a_changed_suite_loses_its_old_rows():
    def row(release, run, tests):
        return [release, "0.7.6", run, tests]

    engine, h100 = row("0.36.0", "engine", "e"), row("0.36.0", "kernel, h100", "h")
    old = [row("0.17.1", "kernel, b200", "old"), engine, h100]
    same, changed = row("0.36.0", "kernel, b200", "old"), row("0.36.0", "kernel, b200", "new")
    assert support_window.with_row(old, same) == [old[0], engine, same, h100]
    assert support_window.with_row(old, changed) == [engine, changed]


def test_a_narrowed_run_is_not_published():
    with pytest.raises(SetupError, match="is not the whole quick tier"):
        support_window.publish([CHECKOUT / "tests/support/releases/4ad5dd3/rehearsal.record.json"])


def test_the_source_names_only_pages_that_exist():
    folders = ("pytest_vllm_guard", "ci", "tests", "kernel_tests", "engine_tests")
    files = [CHECKOUT / "CHANGELOG.md"]
    files += [path for folder in folders for path in (CHECKOUT / folder).rglob("*.py")]
    named = {name for path in files for name in re.findall(r"docs/[\w-]+\.md", path.read_text())}
    assert [name for name in named if not (CHECKOUT / name).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for link in re.findall(r"\]\((?!https:)([^)]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_each_part_of_the_cache_is_described():
    source = "".join(path.read_text() for path in CHECKOUT.glob("pytest_vllm_guard/**/*.py"))
    made = re.findall(r'(?:cache_root\(\)\s+/|build_once\()\s*f?"([a-z-]+)', source)
    # Only earlier releases made these two.
    assert set(made) == PARTS.keys() - {"witness", "triton"}
