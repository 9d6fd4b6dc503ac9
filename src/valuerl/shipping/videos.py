"""Video files, written a frame at a time so that memory stays flat."""

import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import GifImagePlugin, Image

from valuerl.imports import import_extra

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
    """Runs ffmpeg itself, since imageio-ffmpeg's writer doesn't tell whether it succeeded."""

    def __init__(self, path: Path, per_second: float, stack: ExitStack) -> None:
        self._program = import_extra("imageio_ffmpeg", "video").get_ffmpeg_exe()
        self._path, self._per_second, self._stack = path, per_second, stack
        self._complaints = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._ffmpeg: Any = None

    def __call__(self, frame: Image.Image) -> None:
        if self._ffmpeg is None:
            self._start(*frame.size)
        try:
            self._ffmpeg.stdin.write(frame.tobytes())
        except BrokenPipeError:
            self.finish()
            raise

    def finish(self) -> None:
        self._ffmpeg.communicate()
        if self._ffmpeg.returncode:
            self._complaints.seek(0)
            cause = self._complaints.readline().decode(errors="replace").strip()
            raise OSError(f"ffmpeg failed: {cause or f'exit status {self._ffmpeg.returncode}'}")

    def _start(self, width: int, height: int) -> None:
        options = (
            f"-v error -xerror -f rawvideo -pix_fmt rgb24 -s {width}x{height} -r {self._per_second}"
            f" -i - -vf scale={width + width % 2}:{height + height % 2} -pix_fmt yuv420p -crf 25 -y"
        )
        # Absolute, or ffmpeg would read a name with a colon as an address.
        command = [self._program, *options.split(), self._path.absolute()]
        self._ffmpeg = subprocess.Popen(command, stdin=subprocess.PIPE, stderr=self._complaints)
        self._stack.callback(self._stop)

    def _stop(self) -> None:
        self._ffmpeg.kill()
        self._ffmpeg.wait()
        with suppress(BrokenPipeError):
            self._ffmpeg.stdin.close()


@contextmanager
def _mp4(path: Path, per_second: float) -> Iterator[AddFrame]:
    with ExitStack() as stack:
        yield (frames := _Mp4Frames(path, per_second, stack))
        frames.finish()


class Format(NamedTuple):
    open: Callable[[Path, float], AbstractContextManager[AddFrame]]
    most_per_second: int  # Faster environments skip steps, and keep their speed.
    most_frames: int


FORMATS = {
    ".gif": Format(_gif, 30, 3_000),
    ".mp4": Format(_mp4, 60, 100_000),
}
