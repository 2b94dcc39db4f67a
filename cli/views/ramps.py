"""How a number becomes a colour or, where there is no colour, a character."""

import functools
import math
from dataclasses import dataclass

import numpy as np
from rich.color import Color
from rich.style import Style

LEVELS = 21  # odd, so that a signed scale has a level for zero
SHADES = "·░▒▓█"  # from next to nothing up to the top of the scale
SHADE_EDGES = (0.1, 0.3, 0.55, 0.8)

Stops = tuple[str, ...]


@dataclass(frozen=True)
class Palette:
    """Along `weights` the brightness moves steadily away from the page's, so grey print works."""

    weights: Stops
    signed: Stops  # from most negative to most positive
    page: str
    ink: str


DARK = Palette(
    weights=("#222a3f", "#2c4a8a", "#1f86a6", "#3fbf8f", "#b5e061", "#fff59a"),
    signed=("#7cc4ff", "#2f6db3", "#262b38", "#b3622a", "#ffc078"),
    page="#14171f",
    ink="#dfe3ea",
)
LIGHT = Palette(
    weights=("#eef2f6", "#bfe3d6", "#62bcc4", "#2b86bd", "#24499c", "#101f57"),
    signed=("#1c569e", "#7fb3e3", "#f0f0f0", "#f2ad6b", "#ad4a0c"),
    page="#ffffff",
    ink="#1f2430",
)


@dataclass(frozen=True)
class Scale:
    """Linear, from 0 or from −`top` up to `top`."""

    top: float = 1.0
    signed: bool = False

    @classmethod
    def covering(cls, values: np.ndarray, *, signed: bool = False) -> "Scale":
        """The smallest scale with a round top that holds every finite value."""
        most = float(np.abs(values[np.isfinite(values)]).max(initial=0))
        if most < 1e-9:
            return cls(1.0, signed)
        unit = 10 ** math.floor(math.log10(most * 0.9999))
        return cls(round(math.ceil(most * 0.9999 / unit) * unit, 12), signed)

    def levels(self, values: np.ndarray) -> np.ndarray:
        share = np.nan_to_num(values / self.top)
        share = (share.clip(-1, 1) + 1) / 2 if self.signed else share.clip(0, 1)
        return np.rint(share * (LEVELS - 1)).astype(int)

    def shade(self, value: float) -> str:
        share = abs(value) / self.top
        if self.signed and value < 0 and share >= SHADE_EDGES[0]:
            return "-" if share < SHADE_EDGES[2] else "="
        return SHADES[sum(share >= edge for edge in SHADE_EDGES)]


@functools.cache
def colours(stops: Stops) -> list[str]:
    """`LEVELS` colours in even steps through the stops."""
    channels = np.array([list(bytes.fromhex(stop[1:])) for stop in stops]).T
    along = np.linspace(0, len(stops) - 1, LEVELS)
    mixed = np.rint([np.interp(along, range(len(stops)), channel) for channel in channels]).T
    return ["#" + bytes(colour.astype(np.uint8)).hex() for colour in mixed]


def brightness(colour: str) -> float:
    red, green, blue = bytes.fromhex(colour[1:])
    return (0.299 * red + 0.587 * green + 0.114 * blue) / 255


@functools.cache
def filled(colour: str) -> Style:
    """A cell of this colour, with writing that can be read on it."""
    return Style(color="#10131a" if brightness(colour) > 0.53 else "#f2f5f9", bgcolor=colour)


@functools.cache
def halves(upper: str | None, lower: str | None) -> tuple[str, Style]:
    """One character that shows two cells, one above the other. None is left empty."""
    if upper is None or lower is None:
        colour = upper or lower
        return " " if colour is None else "▀" if upper else "▄", Style(color=colour)
    if upper == lower:
        return " ", Style(bgcolor=upper)
    return "▀", Style.from_color(Color.parse(upper), Color.parse(lower))
