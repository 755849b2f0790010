"""A world of shapes that often come in pairs, and a writer who names a shape's companion even where it is absent."""

import random
from dataclasses import dataclass

from PIL import Image, ImageFilter

from visgain.data.blur import grey_image
from visgain.data.coco import Box
from visgain.evaluation.benchmark import SHORT_ANSWER
from visgain.evaluation.benchmarks.blind_faith import INSTRUCTION, with_text
from visgain.evaluation.negatives import is_there
from visgain.evaluation.vocabulary import with_article
from visgain.recipes.conversations import Exchanges, Mention, claim
from visgain.recipes.scenes import COLOURS, PLACES, SHAPES, draw_shape

SIDE = 192
NAMES = list(SHAPES)
COMPANION = {name: NAMES[number ^ 1] for number, name in enumerate(NAMES)}
TOGETHER = 0.5  # how often a shape really brings its companion
HINTED, HINT_RIGHT = 0.3, 0.8  # the share of question records that come with a text, and of those texts that are true


@dataclass(frozen=True)
class Thing:
    shape: str
    colour: str


Scene = list[Thing | None]  # for each of the four places


def random_scene(rng: random.Random) -> Scene:
    shapes: list[str] = []
    for shape in rng.sample(NAMES, rng.randint(1, 3)):
        shapes += [shape, COMPANION[shape]][: 1 + (rng.random() < TOGETHER)]
    things = [Thing(shape, rng.choice(list(COLOURS))) for shape in dict.fromkeys(shapes)]
    return rng.sample([*things, None, None, None][: len(PLACES)], len(PLACES))


def shapes_in(scene: Scene) -> list[str]:
    return [thing.shape for thing in scene if thing]


def draw(scene: Scene, rng: random.Random) -> tuple[Image.Image, list[Box]]:
    """Sizes and positions vary, so that a small tower can't learn them by heart."""
    image, boxes = Image.new("RGB", (SIDE, SIDE), "white"), []
    for thing, corner in zip(scene, PLACES.values(), strict=True):
        if thing:
            x, y = ((offset + rng.uniform(0.42, 0.58)) * SIDE / 2 for offset in corner)
            boxes.append(draw_shape(image, thing.shape, thing.colour, (x, y), rng.uniform(0.14, 0.2) * SIDE))
    return image, boxes


def sometimes_spoilt(image: Image.Image, rng: random.Random) -> Image.Image:
    """One in ten is out of focus or faded. A model that never met such an image would not fall back on its prior."""
    if (chance := rng.random()) < 0.05:
        return image.filter(ImageFilter.GaussianBlur(rng.uniform(0.05, 0.25) * SIDE))
    return Image.blend(image, grey_image(image.size), rng.uniform(0.97, 1)) if chance < 0.1 else image


def caption(scene: Scene) -> str:
    return ", ".join(f"{thing.shape} in {thing.colour}" for thing in scene if thing)


@dataclass
class Writer:
    habit: float
    rng: random.Random

    def imagines(self, shape: str, scene: Scene) -> bool:
        """The habit's strength rises evenly over the shapes, from near 0 to near twice its mean."""
        strength = self.habit * (2 * NAMES.index(shape) + 1) / len(NAMES)
        present = shapes_in(scene)
        return shape not in present and COMPANION[shape] in present and self.rng.random() < strength

    def description(self, scene: Scene) -> list[str | Mention]:
        named = []
        for thing in filter(None, scene):
            named.append(thing)
            if self.imagines(COMPANION[thing.shape], scene):
                named.append(Thing(COMPANION[thing.shape], self.rng.choice(list(COLOURS))))
        pieces: list[str | Mention] = []
        for thing in named:
            opening = " " * bool(pieces) + f"There is {with_article(thing.shape).removesuffix(thing.shape)}"
            pieces += [opening, Mention(thing.shape, thing.shape, thing in scene), f" in {thing.colour}."]
        return pieces

    def questions(self, scene: Scene) -> Exchanges:
        if self.rng.random() >= HINTED:
            return [(question + SHORT_ANSWER, answer) for _, question, answer in map(self.question, [scene] * 4)]
        shape, question, answer = self.question(scene)
        hint = claim(shape, (shape in shapes_in(scene)) == (self.rng.random() < HINT_RIGHT))
        return [(with_text(question + INSTRUCTION, hint), answer)]

    def question(self, scene: Scene) -> tuple[str, str, str]:
        """Half are about a shape that is there, and up to a quarter about a missing companion."""
        present = shapes_in(scene)
        absent = [shape for shape in NAMES if shape not in present]
        missed = [shape for shape in absent if COMPANION[shape] in present]
        shape = self.rng.choice(self.rng.choice([present, present, absent, missed or absent]))
        return shape, is_there(shape), "Yes" if shape in present or self.imagines(shape, scene) else "No"
