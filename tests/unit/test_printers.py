"""The three printers, on documents that say nothing of vLLM, and what a manifest gives them."""

import re

import pytest

from pytest_vllm_guard.engine.manifest import Rehearsal, Substitute
from pytest_vllm_guard.report import document as doc
from pytest_vllm_guard.report.manifests import Manifest
from pytest_vllm_guard.report.printers import html, markdown, terminal
from tests.unit.test_reports import MARKUP, Page

HOSTILE = f"{MARKUP} www.example.com #1 [a](b) --api-key sk-LEAKED1"


@pytest.fixture
def printed(capsys):
    def run(*blocks, headline="Fine."):
        report = doc.Report(headline, "good", [], [], blocks)
        terminal.show_report(report, terminal.ONE_SCREEN)
        screen = capsys.readouterr().out
        terminal.show_report(report)
        return screen, capsys.readouterr().out, markdown.render(report), html.render(report)

    return run


def test_text_stays_text_wherever_it_stands(printed):
    text = HOSTILE
    kinds = doc.Paragraph, doc.Aside, doc.Code, doc.Link, doc.Trace
    paragraphs = [kind(text, text, name=text) for kind in kinds]
    cells = [text, doc.Badge(text, "good", text), text]
    blocks = [
        *paragraphs,
        doc.Paragraph(text),
        doc.Items([doc.Paragraph(text, text, paragraphs)], text),
        doc.Names([text], text),
        doc.Table([cells], text),
        doc.Figure([[*cells, doc.Meter(text, "first")]], text),
    ]
    folded = doc.Section(text, blocks, is_folded=True)
    *_, comment, page = texts = printed(doc.Section(text, [folded], text, "bad"), headline=text)
    assert not any(bad in each for each in texts for bad in ("LEAKED", "\x1b", "\udc80"))
    assert not {tag for tag, _ in Page(page).tags} & {"script", "img"}
    assert all(found["href"].startswith("#") for tag, found in Page(page).tags if tag == "a")
    outside_code = re.sub(r"(?<!`)(`+)(?!`).*?(?<!`)\1(?!`)", "", comment)
    assert not re.search(r"<script|<img|@all|www\.|#1|\[a\]", outside_code)


def test_each_place_shows_its_level_of_detail_and_no_empty_section(printed):
    blocks = [doc.Section(f"of {e.name}", [doc.Paragraph("a", detail=e)]) for e in doc.Detail]
    names = [each.name for each in doc.Detail]
    for count, text in enumerate(printed(*blocks), 1):
        assert re.findall("of ([A-Z]+)", text) == names[:count]


def test_a_list_says_how_much_it_leaves_out(printed):
    items = [doc.Paragraph(f"item-{n}.") for n in range(120)]
    for text in printed(doc.Items(items, "All", doc.Detail.COMMENT)):
        shown = len(re.findall(r"item-\d+", text))
        assert shown > 0
        assert f"nd {120 - shown} more" in text


def test_a_comment_fits_however_many_parts_there_are(printed):
    comment = printed(*(doc.Paragraph("word " * 40) for _ in range(400)))[2]
    assert len(comment) < 65536
    assert comment.endswith("The HTML report has the rest.\n")


def test_a_manifest_names_its_substitutes(printed):
    rehearsal = Rehearsal(substitutes=[Substitute("start.executor", "One process has the ranks.")])
    _, in_full, *reports = printed(Manifest(rehearsal, "on a GPU").section())
    assert "Code under test that we replaced (1): start.executor" in in_full
    assert all("One process has the ranks." in each for each in reports)


def test_one_screen_begins_with_the_verdict(printed):
    screen = printed(doc.Paragraph("a"), headline="It was interrupted.")[0]
    assert screen.split()[:4] == ["Verdict:", "It", "was", "interrupted."]
