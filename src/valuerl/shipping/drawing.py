"""One frame of a video: the game, and a chart beside it."""

from functools import cache
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from valuerl.shipping.cameras import Picture
from valuerl.shipping.charts import Chart

GAME_WIDTH, GAME_HEIGHT = 640, 420  # At most. Twice Atari's height.
PANEL_WIDTH, MARGIN, HEADER = 330, 12, 60
LABEL_WIDTH, VALUE_WIDTH = 112, 62
SHORTEST_ROW, TALLEST_ROW = 19, 34

BACKGROUND, TRACK, TEXT = "#181b22", "#2a2f3a", "#e8eaee"
BAR_COLOURS = {"chosen": "#ffb838", "legal": "#5b93d6"}
TEXT_COLOURS = {"chosen": BAR_COLOURS["chosen"], "legal": TEXT, "illegal": "#737a87"}


def draw_frame(picture: Picture, status: str, chart: Chart) -> Image.Image:
    game = _fitted(Image.fromarray(picture))
    height = max(game.height, HEADER + SHORTEST_ROW * len(chart.bars) + MARGIN)
    width = game.width + PANEL_WIDTH
    frame = Image.new("RGB", (width + width % 2, height + height % 2), BACKGROUND)  # Even, for MP4.
    frame.paste(game, (0, (height - game.height) // 2))

    pen = ImageDraw.Draw(frame)
    left, right = game.width + MARGIN, width - MARGIN
    pen.text((left, MARGIN), status, TEXT, _font(13))
    pen.text((left, MARGIN + 22), chart.title, TEXT, _font(16))
    row = min(TALLEST_ROW, (height - HEADER - MARGIN) // len(chart.bars))
    start, length = left + LABEL_WIDTH, right - VALUE_WIDTH - left - LABEL_WIDTH
    for index, bar in enumerate(chart.bars):
        middle, colour = HEADER + row * index + row // 2, TEXT_COLOURS[bar.state]
        top, bottom = middle - row // 3, middle + row // 3
        pen.text((left, middle), _shortened(bar.label), colour, _font(12), anchor="lm")
        pen.text((right, middle), bar.value, colour, _font(12), anchor="rm")
        if bar.state != "illegal":
            pen.rectangle((start, top, start + length, bottom), TRACK)
            filled = start + length * bar.start, top, start + length * bar.end, bottom
            pen.rectangle(filled, BAR_COLOURS[bar.state])
    return frame


def _fitted(game: Image.Image) -> Image.Image:
    """Small pictures grow by a whole factor, so that their pixels stay sharp."""
    room = min(GAME_WIDTH / game.width, GAME_HEIGHT / game.height)
    scale = int(room) or room
    size = max(1, round(game.width * scale)), max(1, round(game.height * scale))
    return game.resize(size, Image.Resampling.NEAREST if scale >= 1 else Image.Resampling.BILINEAR)


@cache
def _font(size: int) -> Any:
    return ImageFont.load_default(size)


def _shortened(label: str) -> str:
    text = " ".join(label[:40].split())
    while _font(12).getlength(text) > LABEL_WIDTH - 4:
        text = text[:-2] + "…"
    return text
