"""How a report shows numbers and names."""

import io
from pathlib import Path

import numpy as np
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager
from PIL import Image
from synthetic_runs import write_run

from valuerl.figures import Estimate, number
from valuerl.reports.analysis import analyse
from valuerl.reports.drawing import Chart, Interval, Panel, draw
from valuerl.reports.estimates import deviation
from valuerl.reports.findings import findings
from valuerl.reports.page import render_page
from valuerl.reports.reading import read_results
from valuerl.reports.text import p_value
from valuerl.storage.files import read_json, write_json


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (5490.2, "5,490"),
        (99.97, "100"),
        (2.5e12, "2,500,000,000,000"),
        (-3.21e-5, "−0.0000321"),
        (-5.55e-17, "0"),
        (deviation([1e9 + 0.1, 1e9 + 0.1 + 2e-7]), "0"),
        (deviation([1e-6, 3e-6]), "0.000001"),
    ],
)
def test_a_score_has_no_exponent_and_no_rounding_noise(value, text):
    assert number(value) == text


def test_a_tiny_p_is_a_bound():
    assert [p_value(p) for p in (3e-20, 0.0312, np.nan)] == ["< 0.001", "0.0312", "–"]


def test_wrapped_returns_are_not_passed_off_as_raw():
    write_run(run := Path("run"))
    assert "wrapped" not in " ".join(findings(analyse(read_results(run))))
    record = read_json(run / "run.json")
    write_json(run / "run.json", record | {"protocol": "Toy, rewards as wrapped by Shaped"})
    said = " ".join(findings(analyse(read_results(run))))
    assert "the final wrapped return is 100" in said
    assert "the returns of dqn are sums of rewards as wrapped by Shaped" in said


@pytest.mark.parametrize(
    ("settings", "cell"),
    [
        ({"keep": "best"}, "best evaluated"),
        ({"keep": "recent"}, "latest not clearly worse"),
        ({"keep": "recent", "eval_every": 0}, "last"),
    ],
)
def test_the_page_says_which_checkpoint_was_scored(settings, cell):
    write_run(run := Path("run"), **settings)
    assert f">{cell}<" in render_page(read_results(run), [], {}, {})


def blocks_font(characters):
    """A font that draws each of these characters as a black square."""
    pen = TTGlyphPen(None)
    pen.moveTo((0, 0))
    for corner in ((0, 1000), (1000, 1000), (1000, 0)):
        pen.lineTo(corner)
    pen.closePath()
    font = FontBuilder(1000)
    font.setupGlyphOrder([".notdef", "block"])
    font.setupCharacterMap(dict.fromkeys(map(ord, characters), "block"))
    font.setupGlyf({".notdef": TTGlyphPen(None).glyph(), "block": pen.glyph()})
    font.setupHorizontalMetrics(dict.fromkeys([".notdef", "block"], (1000, 0)))
    font.setupHorizontalHeader(ascent=1000, descent=0)
    font.setupNameTable({"familyName": "Blocks", "styleName": "Regular", "psName": "Blocks"})
    font.setupOS2()
    font.setupPost()
    font.save(path := str(Path("blocks.ttf").absolute()))
    return path


def test_chinese_and_japanese_names_use_an_installed_font(monkeypatch):
    Path("broken.ttf").write_text("no font")
    installed = [str(Path("broken.ttf").absolute()), blocks_font("学习かな")]
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: installed)
    monkeypatch.setattr(font_manager.fontManager, "ttflist", [*font_manager.fontManager.ttflist])
    panel = Panel("かな", intervals=[Interval("学习", "学习", Estimate(1, 0, 2))])
    drawn = draw(Chart("", "", "x", "y", [panel]), ["学习"])
    black = np.asarray(Image.open(io.BytesIO(drawn.png)).convert("L")) == 0
    squares = np.lib.stride_tricks.sliding_window_view(black, (12, 12)).all((2, 3))
    assert squares[:, 200:].any() and squares[:, :100].any()  # The title, and the label.
    assert b"+Blocks" in drawn.pdf
