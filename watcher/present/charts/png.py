"""A chart as a picture for email and Slack, with lettering that a phone can still show."""

import io

from PIL import Image, ImageDraw, ImageFont

from watcher.model.curve import Chart
from watcher.present.charts.layout import Layout, MarkColour, lay_out

WIDTH, HEIGHT = 1000, 640
LETTERING = 36  # a phone shows the picture a third as wide, which makes this 12 pixels
_SCALE = 2  # Pillow draws no smooth lines, so draw large and shrink
_EDGE, _TOP, _BOTTOM = 20, 84, HEIGHT - 196
_LEGEND_ROWS = (HEIGHT - 112, HEIGHT - 68, HEIGHT - 24)
_INK, _MUTED, _GRID, _LINE = "#1c2330", "#5f6b7c", "#e6e9ee", "#2f62d0"
_TONES: dict[MarkColour, str] = {
    "critical": "#cf3339",
    "warning": "#c77700",
    "good": "#1a8a55",
    "checkpoint": "#8b96a6",
    "gap": "#6b5ca5",
    "action": "#0b7f8c",
    "idle": "#8b96a6",
}
_MOST_LETTERS = 120  # more than fit on a line
_WASH = "1c"  # alpha of a band


def render_png(chart: Chart) -> bytes:
    picture = _Picture(lay_out(chart))
    picture.draw_title()
    picture.draw_axes()
    picture.draw_marks()
    picture.draw_lines()
    picture.draw_legend()
    file = io.BytesIO()
    picture.image.reduce(_SCALE).save(file, "PNG")
    return file.getvalue()


class _Picture:
    """Draws a layout. Coordinates are pixels of the finished picture."""

    def __init__(self, layout: Layout) -> None:
        self.image = Image.new("RGB", (WIDTH * _SCALE, HEIGHT * _SCALE), "white")
        self._draw = ImageDraw.Draw(self.image, "RGBA")
        self._font = ImageFont.load_default(LETTERING * _SCALE)
        self._layout = layout
        labels = [self._width(tick.label) for tick in layout.y_ticks]
        self._left = _EDGE + 12 + max(labels, default=12)
        self._right = WIDTH - _EDGE - 24

    def draw_title(self) -> None:
        note = "by step, log scale" if self._layout.log else "by step"
        title = self._fitted(self._layout.title, WIDTH - 3 * _EDGE - self._width(note))
        self._text(_EDGE, 50, title, "ls", _INK)
        self._text(2 * _EDGE + self._width(title), 50, note, "ls")

    def draw_axes(self) -> None:
        for tick in self._layout.y_ticks:
            y = self._y(tick.at)
            self._box(self._left, y - 0.5, self._right, y + 0.5, _GRID)
            self._text(self._left - 12, y, tick.label, "rm")
        self._box(self._left, _BOTTOM, self._right, _BOTTOM + 1, _TONES["checkpoint"])
        ticks = self._layout.x_ticks
        widest = max((self._width(tick.label) for tick in ticks), default=0.0)
        crowded = ticks[1:] and self._x(ticks[1].at) - self._x(ticks[0].at) < widest + _EDGE
        for tick in ticks[:: 2 if crowded else 1]:
            x = min(self._x(tick.at), WIDTH - self._width(tick.label) / 2 - 4)
            self._text(x, _BOTTOM + 34, tick.label, "mm")
        if not self._layout.lines:
            self._text(self._x(0.5), self._y(0.5), "No finite value", "mm")

    def draw_marks(self) -> None:
        for band in self._layout.bands:
            start, end, colour = self._x(band.start), self._x(band.end), _TONES[band.tone]
            if band.tone == "gap":
                self._box(start - 3, _TOP - 10, end + 3, _TOP - 2, colour)
            else:
                self._box(start, _TOP, end, _BOTTOM, colour + _WASH)
            if band.has_onset:
                self._box(start - 1, _TOP, start + 1, _BOTTOM, colour)
            if band.detected is not None:
                self._dashes(self._x(band.detected), _TOP, _BOTTOM, colour)
        for x in map(self._x, self._layout.interventions):
            self._box(x - 0.5, _TOP, x + 0.5, _BOTTOM, _TONES["action"])
            self._arrow(x, _TOP - 8, _TONES["action"])
        for at in self._layout.checkpoints:
            self._dot(self._x(at), _BOTTOM, 6, _TONES["checkpoint"])
        if self._layout.last_good is not None:
            x = self._x(self._layout.last_good)
            self._dashes(x, _TOP, _BOTTOM, _TONES["good"])
            self._dot(x, _BOTTOM, 11, _TONES["good"])

    def draw_lines(self) -> None:
        for line in self._layout.lines:
            points = [(self._x(x), self._y(y)) for x, y in line]
            width = 4 if len(points) < 200 else 3
            self._draw.line([_scaled(*point) for point in points], _LINE, width * _SCALE, "curve")
            self._dot(*points[-1], 4, _LINE)

    def draw_legend(self) -> None:
        x, row = float(_EDGE), 0
        for tone, label, shape in self._layout.legend:
            label = self._fitted(label, WIDTH - 2 * _EDGE - 32)
            if x + 32 + self._width(label) > WIDTH - _EDGE:
                x, row = _EDGE, row + 1
            if row == len(_LEGEND_ROWS):
                return
            y, colour = _LEGEND_ROWS[row], _TONES[tone]
            if shape == "dot":
                self._dot(x + 11, y, 6 if tone == "checkpoint" else 11, colour)
            elif shape == "arrow":
                self._arrow(x + 11, y, colour)
            elif shape == "line":
                self._box(x + 9, y - 17, x + 13, y + 17, colour)
            else:
                self._dashes(x + 11, y - 18, y + 19, colour)
            self._text(x + 32, _LEGEND_ROWS[row], label, "lm", _INK)
            x += self._width(label) + 64

    def _x(self, at: float) -> float:
        return self._left + at * (self._right - self._left)

    def _y(self, at: float) -> float:
        return _BOTTOM - at * (_BOTTOM - _TOP)

    def _width(self, text: str) -> float:
        return self._font.getlength(text) / _SCALE

    def _fitted(self, text: str, room: float) -> str:
        """Shorten text to fit, and escape what is beyond ASCII, which the font lacks."""
        text = text.encode("ascii", "backslashreplace").decode()[:_MOST_LETTERS]
        while self._width(text) > room:
            text = text[:-4] + "..."
        return text

    def _text(self, x: float, y: float, text: str, anchor: str, colour: str = _MUTED) -> None:
        self._draw.text(_scaled(x, y), text, colour, self._font, anchor)

    def _box(self, left: float, top: float, right: float, bottom: float, colour: str) -> None:
        self._draw.rectangle((_scaled(left, top), _scaled(right, bottom)), colour)

    def _dashes(self, x: float, top: int, bottom: int, colour: str) -> None:
        for y in range(top, bottom - 8, 14):
            self._box(x - 1, y, x + 1, y + 8, colour)

    def _arrow(self, x: float, y: float, colour: str) -> None:
        corners = ((x - 11, y - 9), (x + 11, y - 9), (x, y + 10))
        self._draw.polygon([_scaled(*each) for each in corners], colour)

    def _dot(self, x: float, y: float, radius: float, colour: str) -> None:
        self._draw.circle(_scaled(x, y), radius * _SCALE, colour)


def _scaled(x: float, y: float) -> tuple[float, float]:
    return x * _SCALE, y * _SCALE
