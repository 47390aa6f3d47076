"""The manual says what the product does. tests/long runs its commands."""

import re
from typing import get_args

import pytest
from packaging.version import Version

from ci.maintain import pages
from ci.maintain.suite_runs import CHECKOUT
from pytest_vllm_guard.core.cache import PARTS
from pytest_vllm_guard.core.evidence import KINDS, Check, Place
from pytest_vllm_guard.core.toml import read_toml
from pytest_vllm_guard.known_bugs import KnownBug
from pytest_vllm_guard.triage.families import FAMILIES

PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]
NIGHTLY = "ci/workflows/nightly.yml"


def text_of(name):
    return (CHECKOUT / name).read_text()


def test_the_table_of_bugs_is_that_of_the_data():
    assert pages.BUGS.read_text() == pages.page_of_bugs(), "run ci/maintain/pages.py"


def test_the_example_of_a_bug_loads(write):
    example = re.search(r"```toml\n(.*?)```", text_of("docs/contributing.md"), re.DOTALL)[1]
    assert KnownBug("it", **read_toml(write(example, "it.toml"))).log["family"] in FAMILIES


def test_every_option_and_family_is_described():
    options = re.findall(r'"(--guard[\w-]*)"', text_of("pytest_vllm_guard/plugin/options.py"))
    assert [name for name in options if f"`{name}" not in text_of("docs/options.md")] == []
    assert [name for name in FAMILIES if f"`{name}`" not in text_of("docs/triage.md")] == []


def test_every_kind_of_evidence_and_every_check_is_described():
    names = [*KINDS, *get_args(Check), *get_args(Place)]
    assert [name for name in names if f"`{name}`" not in text_of("docs/how-it-works.md")] == []


def test_ci_pins_the_newest_tested_release_and_the_nightly_template_does_not():
    (pinned,) = re.findall(r"NEWEST_STACK=(\S+)", text_of(".ci/run"))
    tested = re.findall(r"^\| (\d+\.\d+\.\d+) \|", text_of("docs/support.md"), re.MULTILINE)
    assert pinned == f"vllm-{max(map(Version, tested))}"
    assert "pip install --upgrade vllm " in text_of(NIGHTLY)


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
    assert set(made) == PARTS.keys() - {"witness", "objects"}  # a compiler wrapper makes the last
