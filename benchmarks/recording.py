"""Run `kvgpt demo` in a real terminal, and save what its screen shows as docs/demo.gif.

    python -m benchmarks.recording

It needs the `peers` extra. Nothing is edited, but the training is played faster.
"""

import fcntl
import os
import pty
import struct
import subprocess
import tempfile
import termios
import time
from contextlib import suppress
from pathlib import Path

import matplotlib
import pyte
from PIL import Image, ImageDraw, ImageFont

from benchmarks.common import KVGPT
from kvgpt import ROOT

COLUMNS, LINES, FRAME_SECONDS, FASTER = 96, 24, 0.15, 10


def screens(command: list[str]) -> list[tuple[float, list[str]]]:
    """Each state of the screen, and when it appeared."""
    screen = pyte.Screen(COLUMNS, LINES)
    stream, (ours, theirs) = pyte.ByteStream(screen), pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", LINES, COLUMNS, 0, 0))
    stream.feed(b"$ kvgpt demo\r\n")
    found = [(time.monotonic(), list(screen.display))]
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"TERM": "xterm-256color"}
        child = subprocess.Popen(
            command, stdin=theirs, stdout=theirs, stderr=theirs, cwd=folder, env=environment
        )
        os.close(theirs)
        with suppress(OSError):  # which is how a terminal says that its program has ended
            while data := os.read(ours, 65_536):
                stream.feed(data)
                if time.monotonic() - found[-1][0] < FRAME_SECONDS:
                    found[-1] = found[-1][0], list(screen.display)
                else:
                    found.append((time.monotonic(), list(screen.display)))
        if child.wait():
            raise SystemExit("\n".join(screen.display))
    return found


def picture(lines: list[str]) -> Image.Image:
    font = ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSansMono.ttf"), 15)
    image = Image.new("L", (round(font.getlength("m") * COLUMNS) + 24, 19 * LINES + 24), 24)
    for number, line in enumerate(lines):
        ImageDraw.Draw(image).text((12, 12 + 19 * number), line, fill=232, font=font)
    return image.quantize(8)


def main() -> None:
    found = screens([*KVGPT, "demo"])
    times = [when for when, _ in found]
    milliseconds = [
        max(20, round(1000 * (end - start) / (1 if "2. Generate" in "".join(lines) else FASTER)))
        if "training" in "".join(lines)
        else round(1000 * (end - start))
        for (start, lines), end in zip(found, [*times[1:], times[-1] + 6], strict=True)
    ]
    first, *rest = (picture(lines) for _, lines in found)
    path = ROOT / "docs" / "demo.gif"
    first.save(path, save_all=True, append_images=rest, duration=milliseconds, loop=0)
    print(f"{times[-1] - times[0]:.0f} s, in {len(found)} frames: {path}")
    print("\n".join(found[-1][1]))


if __name__ == "__main__":
    main()
