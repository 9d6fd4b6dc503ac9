"""Installed fonts for the characters that Matplotlib's own lacks, such as Chinese and Japanese."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from matplotlib import font_manager

DEFAULT = "DejaVu Sans"


class _Font(NamedTuple):
    path: str
    family: str
    characters: frozenset[int]
    is_truetype: bool
    is_plain: bool  # Upright, and of the usual weight.


def font_style(text: str) -> dict[Any, Any]:
    """Matplotlib's settings for this text. Each glyph comes from the first font that has it."""
    default = font_manager.get_font(font_manager.findfont(DEFAULT))
    fonts = _covering(frozenset(ord(c) for c in text if not default.get_char_index(ord(c))))
    return {
        "font.family": [DEFAULT, *(font.family for font in fonts)],
        # Publishers refuse Type 3, but Type 42 can hold only TrueType outlines.
        "pdf.fonttype": 42 if all(font.is_truetype for font in fonts) else 3,
    }


@cache
def _covering(missing: frozenset[int]) -> list[_Font]:
    chosen: list[_Font] = []
    fonts = list(_installed(missing)) if missing else []
    while useful := [font for font in fonts if font.characters & missing]:
        best = max(
            useful,
            key=lambda f: (
                len(f.characters & missing),
                f.is_plain,
                f.is_truetype,
                "Sans" in f.family,
            ),
        )
        font_manager.fontManager.addfont(best.path)
        chosen.append(best)
        missing -= best.characters
    return chosen


def _installed(wanted: frozenset[int]) -> Iterator[_Font]:
    """From the system, since Matplotlib's list misses what was installed after its first use."""
    for path in sorted(font_manager.findSystemFonts()):
        with suppress(OSError, RuntimeError):  # Not every file there can be read.
            font = font_manager.get_font(path)
            characters = frozenset(filter(font.get_char_index, wanted))
            if characters and font.scalable:
                entry = font_manager.ttfFontProperty(font)
                profile = font.get_sfnt_table("maxp")  # Version 0.5 marks PostScript outlines.
                is_truetype = profile is not None and profile["version"][0] == 1
                is_plain = entry.style == "normal" and entry.weight == 400
                yield _Font(path, entry.name, characters, is_truetype, is_plain)
