"""Video files, written a frame at a time so that memory stays flat."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import GifImagePlugin, Image

from valuerl.imports import import_extra
from valuerl.runtime import default_variables

AddFrame = Callable[[Image.Image], None]


class _GifFrames:
    """Pillow's own `save` keeps all frames in memory. Here each holds only the changed pixels."""

    def __init__(self, file: BinaryIO, per_second: float) -> None:
        self._file, self._per_second = file, per_second
        self._count = 0

    def __call__(self, frame: Image.Image) -> None:
        if self._count == 0:
            header, _ = GifImagePlugin.getheader(Image.new("P", frame.size), info={"loop": 0})
            self._file.writelines(header)
        pixels = np.asarray(frame)
        changed = np.ones(pixels.shape[:2], bool)
        if self._count:
            changed = (pixels != self._shown).any(-1)
            changed[0, 0] |= not changed.any()  # A frame can't be empty.
        colours = Image.fromarray(pixels[changed][None]).quantize(255)
        palette = colours.getpalette() or []
        clear = len(palette) // 3
        indices = np.full(changed.shape, clear, np.uint8)
        indices[changed] = np.asarray(colours)[0]
        patch = Image.fromarray(indices)
        patch.putpalette([*palette, 0, 0, 0])
        box: Any = Image.fromarray(changed).getbbox()
        # A GIF counts in hundredths of a second. Rounding the clock keeps the speed true.
        start, end = (round(100 * n / self._per_second) for n in (self._count, self._count + 1))
        options = {"transparency": clear, "disposal": 1, "include_color_table": True}
        self._file.writelines(
            GifImagePlugin.getdata(patch.crop(box), box[:2], duration=10 * (end - start), **options)
        )
        self._shown: np.ndarray = pixels
        self._count += 1


@contextmanager
def _gif(path: Path, per_second: float) -> Iterator[AddFrame]:
    with path.open("wb") as file:
        yield _GifFrames(file, per_second)
        file.write(b";")  # The trailer.


class _Mp4Frames:
    def __init__(self, path: Path, per_second: float) -> None:
        self._ffmpeg = import_extra("imageio_ffmpeg", "video")
        self._path, self._per_second = path, per_second
        self._stream: Any = None

    def __call__(self, frame: Image.Image) -> None:
        if self._stream is None:
            # Absolute, or ffmpeg would read a name with a colon as an address.
            self._stream = self._ffmpeg.write_frames(
                str(self._path.absolute()), frame.size, fps=self._per_second, macro_block_size=2
            )
            # Or it starts ffmpeg by a full fork, which is unsafe beside JAX's threads.
            with default_variables(IMAGEIO_FFMPEG_NO_PREVENT_SIGINT="1"):
                next(self._stream)
        self._stream.send(frame.tobytes())

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close()


class Format(NamedTuple):
    open: Callable[[Path, float], AbstractContextManager[AddFrame]]
    most_per_second: int  # Faster environments skip steps, and keep their speed.
    most_frames: int


FORMATS = {
    ".gif": Format(_gif, 30, 3_000),
    ".mp4": Format(lambda *given: closing(_Mp4Frames(*given)), 60, 100_000),
}
