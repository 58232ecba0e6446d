import re
from html.parser import HTMLParser

import pytest
from rich.console import Console
from toys import PLAIN, ChannelMeans, write_color_folders

from tintproof import audit, compare, load_model
from tintproof.report.html import Axis, comparison_page
from tintproof.report.terminal import comparison_view, report_view
from tintproof.runtime.text import plain

HOSTILE = ["<script>", "[red]x", "{{7}}&$x$"]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def printed(view):
    console = Console(width=80, record=True)
    console.print(view)
    return console.export_text()


@pytest.fixture
def run(tmp_path):
    model = load_model(ChannelMeans(), preprocessing=PLAIN, classes=HOSTILE)
    audit(model, write_color_folders(tmp_path / "data", 5, HOSTILE), tmp_path / "run", suite="standard")
    return tmp_path / "run"


def test_pages_are_self_contained_and_names_stay_text(run):
    report, comparison = Page((run / "report.html").read_text("utf-8")), Page(comparison_page(compare(run, run)))
    assert report.sources
    for page in (report, comparison):
        assert "script" not in page.tags
        assert all(name in page.text for name in HOSTILE)
        assert all(source.startswith("data:image/jpeg") for source in page.sources)


def test_names_stay_text_in_the_terminal(run):
    assert all(name in printed(comparison_view(compare(run, run))) for name in HOSTILE)
    assert plain("\x1b[2J金魚\n").plain == r"\x1b[2J金魚\n"


def test_of_many_classes_only_those_that_lost_are_listed(run):
    comparison = compare(run, run)
    same = comparison.clean_per_class[HOSTILE[0]]
    classes = {f"steady-{number}": same for number in range(20)} | {"loser": same.model_copy(update={"change": -0.2})}
    table = printed(comparison_view(comparison.model_copy(update={"clean_per_class": classes})))
    assert ("loser" in table, "steady" in table) == (True, False)


def test_the_table_fits_80_columns_with_intervals_and_counts(model, colors):
    report = audit(model, colors, attacks="bgr")
    table = printed(report_view(report, report.verdict))
    assert re.search(r"bgr +100\.0 +33\.3 +66\.7 \[4\d\.\d, 82\.7\] +30", table)


def test_axes_have_round_ticks_around_the_data():
    axis = Axis.around([(0.807, 0.822), (0.929, 0.939)])
    assert axis.ticks == pytest.approx([0.8, 0.85, 0.9, 0.95])
    assert axis.at(0.875) == "50.00%"
    assert len(Axis.around([(0, 0)]).ticks) == 2
