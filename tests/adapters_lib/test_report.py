from html.parser import HTMLParser

import pytest

import adapters_lib
from adapters_lib.cli import main
from tests.adapters_lib import tiny


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.text += text


@pytest.mark.slow
def test_report_of_both_kinds_is_self_contained(clip_run, d3_run, tmp_path):
    main(["report", str(clip_run.folder), str(d3_run.folder), "--out", str(tmp_path / "a/b.html")])
    page = ParsedPage(tmp_path / "a/b.html")
    assert len(page.links) == 1 + 6 + 4 + 2
    assert all(link.startswith("data:image/") for link in page.links)
    assert f"{clip_run.metrics['evaluation']['robust_accuracy']:.1%}" in page.text
    assert all(part in page.text for part in ("PGD-20", "2/255", "ROC", "d3-run: ra-rce"))


def test_report_escapes_user_text(clip_options, tmp_path):
    name = "<script>$\\x$ & 猫"
    root = tiny.save_images(tmp_path / "<b>", {"": 2}, {name: 0, "plain": 200})
    options = clip_options | {"data": root, "method": "zero-shot", "out": tmp_path / "<iframe>"}
    page = ParsedPage(adapters_lib.report(tiny.train_clip(**options), tmp_path / "a.html"))
    assert name in page.text
    assert page.tags.isdisjoint({"script", "iframe"})


def test_report_replaces_only_an_existing_report(clip_run, tmp_path):
    for _ in range(2):
        adapters_lib.report(clip_run, tmp_path / "a.html")
    (tmp_path / "a.html").write_text("mine")
    with pytest.raises(ValueError, match="not a report"):
        adapters_lib.report(clip_run, tmp_path / "a.html")
    assert (tmp_path / "a.html").read_text() == "mine"
