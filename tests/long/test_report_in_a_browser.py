"""Chromium builds the report's page without running anything that a log put into it."""

from ci.benchmarks.browser import open_page
from tests.unit.test_reports import MARKUP, Page, failed, record


def test_text_stays_text(vllm_guard, tmp_path):
    record(failed(MARKUP, MARKUP, detail=MARKUP, rerun=MARKUP)).write(tmp_path / "record.json")
    vllm_guard("report", "record.json", "--html=r.html")
    page = Page(open_page(tmp_path / "r.html", "--dump-dom"))
    assert not {tag for tag, _ in page.tags} & {"script", "img", "link"}
    assert "vllm-guard: 1 case failed" in page.text
    assert "<script>document.title='ran'</script>" in page.text
