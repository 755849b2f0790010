"""Drawn scenes, whose objects, colours, counts and positions are known exactly."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageDraw

from visgain.data.coco import Box, Photo
from visgain.evaluation.vocabulary import plural, with_article

SIDE = 384
SMOOTHING = 3  # drawn this much larger and then shrunk, since Pillow does not antialias
COLOURS = {
    "red": "#d62828",
    "blue": "#1d5fd6",
    "green": "#2a9d3a",
    "yellow": "#f2c511",
    "purple": "#7b2cbf",
    "black": "#161616",
}
PLACES = {"top left": (0, 0), "top right": (1, 0), "bottom left": (0, 1), "bottom right": (1, 1)}
NUMBERS = {2: "two", 3: "three"}
SLOTS = {1: [(0.5, 0.5)], 2: [(0.28, 0.5), (0.72, 0.5)], 3: [(0.28, 0.7), (0.72, 0.7), (0.5, 0.28)]}  # within a quarter

Outline = list[tuple[float, float]]  # within a square from -1 to 1, y downwards


def around(corners: int, radius: Callable[[int], float] = lambda corner: 1) -> Outline:
    angles = [2 * math.pi * corner / corners for corner in range(corners)]
    return [(radius(i) * math.sin(angle), -radius(i) * math.cos(angle)) for i, angle in enumerate(angles)]


def heart() -> Outline:
    lobe = [(0.5 + 0.5 * math.cos(step / 10), -0.4 - 0.5 * math.sin(step / 10)) for step in range(-7, 32)]
    return [(0, 1), *lobe, *[(-x, y) for x, y in reversed(lobe)]]


def cross() -> Outline:
    arm = [-0.3 - 1j, 0.3 - 1j, 0.3 - 0.3j]
    corners = [corner * 1j**quarter for quarter in range(4) for corner in arm]
    return [(corner.real, corner.imag) for corner in corners]


SHAPES: dict[str, Outline] = {
    "circle": around(90),
    "square": [(-0.85, -0.85), (0.85, -0.85), (0.85, 0.85), (-0.85, 0.85)],
    "triangle": [(0, -0.9), (1, 0.85), (-1, 0.85)],
    "star": around(10, lambda corner: 0.42 if corner % 2 else 1),
    "heart": heart(),
    "cross": cross(),
    "arrow": [(-1, -0.25), (0.2, -0.25), (0.2, -0.7), (1, 0), (0.2, 0.7), (0.2, 0.25), (-1, 0.25)],
    "hexagon": around(6),
}
SYNONYMS = {
    "circle": ["ball", "dot", "disc", "disk", "oval"],
    "square": ["rectangle", "box", "cube"],
    "cross": ["plus", "plus sign"],
}
# Shapes come with their companions more often than with others, so that POPE's adversarial split has some to find.
COMPANIONS = [["circle", "square", "triangle"], ["star", "heart", "circle"], ["cross", "arrow", "hexagon"]]


@dataclass
class Group:
    shape: str
    colour: str
    count: int
    place: str

    def __str__(self) -> str:
        name = f"{self.colour} {self.shape}"
        counted = with_article(name) if self.count == 1 else f"{NUMBERS[self.count]} {plural(name)}"
        return f"{counted} at the {self.place}"


def random_scene(rng: random.Random) -> list[Group]:
    shapes = list(dict.fromkeys([*rng.sample(rng.choice(COMPANIONS), 2), rng.choice(list(SHAPES))]))
    colours, places = rng.sample(list(COLOURS), len(shapes)), rng.sample(list(PLACES), len(shapes))
    groups = list(map(Group, shapes, colours, rng.choices([1, 1, 2, 3], k=len(shapes)), places, strict=True))
    return sorted(groups, key=lambda group: list(PLACES).index(group.place))


def describe(scene: list[Group]) -> str:
    *first, last = map(str, scene)
    return f"The image shows {', '.join(first)} and {last}."


def draw_scene(scene: list[Group], path: Path) -> Photo:
    image = Image.new("RGB", (SIDE * SMOOTHING,) * 2, "white")
    photo = Photo(path, SIDE, SIDE)
    for group in scene:
        radius = SIDE * (0.17 if group.count == 1 else 0.095)
        for slot in SLOTS[group.count]:
            x, y = ((corner + offset) * SIDE / 2 for corner, offset in zip(PLACES[group.place], slot, strict=True))
            photo.boxes.append(draw_shape(image, group.shape, group.colour, (x, y), radius, SMOOTHING))
    path.parent.mkdir(parents=True, exist_ok=True)
    image.reduce(SMOOTHING).save(path)
    return photo


def draw_shape(
    image: Image.Image, shape: str, colour: str, centre: tuple[float, float], radius: float, scale: int = 1
) -> Box:
    """`image` is `scale` times as large as the one that the other figures are about."""
    xs, ys = zip(*[(centre[0] + radius * dx, centre[1] + radius * dy) for dx, dy in SHAPES[shape]], strict=True)
    points = [(x * scale, y * scale) for x, y in zip(xs, ys, strict=True)]
    ImageDraw.Draw(image).polygon(points, fill=COLOURS[colour])
    bbox = min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)
    return Box(shape, tuple(round(value, 1) for value in bbox))
