"""Conversations to token ids, with the answers' spans taken from the chat template."""

import json
import re
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Self

import jinja2
import numpy as np

from visgain.data.records import MARKER, Turn, as_messages, count_images
from visgain.errors import BadRecord, VisgainError
from visgain.storage import fingerprint

TEMPLATES = Path(__file__).parent / "templates"
PLACEHOLDER = "\ue000answer\ue001"  # private-use characters, which no template holds
QUESTION = Turn(role="user", text=f"{MARKER}question")


@dataclass
class Tokens:
    """A conversation's ids, and a row for each of its answer tokens."""

    text: str  # as the template renders it
    images: int  # that the text shows
    ids: np.ndarray
    places: np.ndarray  # index into `ids`
    turns: np.ndarray  # index of the turn
    starts: np.ndarray  # character offsets into the turn's text
    ends: np.ndarray
    stops: np.ndarray  # whether the token ends the turn

    @property
    def answer_ids(self) -> np.ndarray:
        return self.ids[self.places]

    def is_cut_from(self, turns: list[Turn]) -> bool:
        return bool(self.turns[-1] < len(turns) - 1)

    def stop_counts(self) -> tuple[np.ndarray, np.ndarray]:
        """For each answer token, how many stop tokens come before its own, and how far it is from that one.

        Expanding images changes neither, so they find an answer in any processor's ids.
        """
        own_stops = self.places[np.searchsorted(self.turns, self.turns, side="right") - 1]
        all_stops = np.flatnonzero(self.ids == self.ids[self.places[-1]])
        return np.searchsorted(all_stops, own_stops), own_stops - self.places

    def within(self, expanded: np.ndarray) -> Self:
        before, distances = self.stop_counts()
        stops = np.flatnonzero(expanded == self.ids[self.places[-1]])
        if len(stops) > before[-1] and (expanded[places := stops[before] - distances] == self.answer_ids).all():
            return replace(self, ids=expanded, places=places)
        raise BadRecord("the model's processor rewrites an answer")


class Chat:
    def __init__(self, processor: Any, template: str | None, image_token_id: int | None) -> None:
        self.image_token_id = image_token_id  # where the model puts an image's embeddings
        self.processor = processor
        self.tokenizer = processor.tokenizer
        specials = {token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special}
        specials.add(str(getattr(processor, "image_token", None) or MARKER))
        self.control_tokens = re.compile("|".join(map(re.escape, [PLACEHOLDER, *sorted(specials)])))
        self.expansion = lru_cache(1024)(self.read_expansion)
        if template is not None:
            processor.chat_template = template_text(template)  # on the processor, so that a checkpoint carries it
        elif self.is_vicuna_without_stop():
            processor.chat_template = template_text("vicuna_v1")
        self.lead, self.tail = self.answer_frame()
        if not self.ends_in_stop_token(self.tail):
            raise VisgainError(
                "this chat template puts no stop token after an answer, so a model trained with it would never "
                "learn to stop: name another in model.template"
            )
        self.stop_token_id: int = self.tokenizer(self.tail, add_special_tokens=False).input_ids[-1]

    @cached_property
    def fingerprint(self) -> str:
        """Of all that decides an answer's tokens. Calls leave their padding and truncation in the tokenizer."""
        state = json.loads(self.tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
        return fingerprint(state, self.lead, self.tail)

    def render(self, turns: list[Turn], add_generation_prompt: bool = False) -> str:
        try:
            return self.processor.apply_chat_template(as_messages(turns), add_generation_prompt=add_generation_prompt)
        except jinja2.TemplateError as error:
            raise BadRecord(f"the chat template failed: {error}") from None

    def answer_frame(self) -> tuple[str, str]:
        """What the model writes around an answer: after the generation prompt, and to end the turn."""
        if not self.processor.chat_template:
            raise VisgainError("this model has no chat template: name one in model.template")
        prompt = self.render([QUESTION], add_generation_prompt=True)
        before, found, after = self.render([QUESTION, Turn(role="assistant", text=PLACEHOLDER)]).partition(PLACEHOLDER)
        imageless = self.render([Turn(role="user", text="question")], add_generation_prompt=True)
        if not found or prompt.split() == imageless.split():
            raise VisgainError("this chat template leaves out images or answers: name another in model.template")
        # Some generation prompts open a thought that a finished answer does not have.
        return before[len(prompt) :] if before.startswith(prompt) else "", after.rstrip()

    def ends_in_stop_token(self, tail: str) -> bool:
        return any(match.end() == len(tail) for match in self.control_tokens.finditer(tail))

    def is_vicuna_without_stop(self) -> bool:
        if not self.processor.chat_template or self.tokenizer.eos_token != "</s>":
            return False
        prompt = self.render([QUESTION], add_generation_prompt=True)
        return (
            "USER:" in prompt and prompt.endswith("ASSISTANT:") and not self.ends_in_stop_token(self.answer_frame()[1])
        )

    def adds_special_tokens(self, text: str) -> bool:
        return not (self.tokenizer.bos_token and text.startswith(self.tokenizer.bos_token))

    def encode(self, text: str, **options: bool) -> Any:
        return self.tokenizer(text, add_special_tokens=self.adds_special_tokens(text), verbose=False, **options)

    def check_text(self, turns: list[Turn]) -> None:
        for number, turn in enumerate(turns, 1):
            for piece in turn["text"].split(MARKER):
                if control := self.control_tokens.search(piece):
                    raise BadRecord(f"control token in the text: {control[0]} in turn {number}")

    def prompt(self, turns: list[Turn]) -> str:
        self.check_text(turns)
        return self.render(turns, add_generation_prompt=True)

    def tokenize(self, turns: list[Turn]) -> Tokens:
        """With each image as its one marker."""
        self.check_text(turns)
        text, answer_starts = self.locate_answers(turns)
        encoding = self.encode(text, return_offsets_mapping=True)
        # A token that the tokenizer appends by itself has the offsets (0, 0), and the search below needs order.
        starts, ends = np.maximum.accumulate(encoding.offset_mapping).T
        rows = []
        for turn, (lead_start, start) in answer_starts.items():
            length = len(turns[turn]["text"])
            first = np.searchsorted(ends, lead_start, side="right")
            last = np.searchsorted(ends, start + length + len(self.tail), side="left")
            span = np.arange(first, last + 1)
            offsets = np.clip([starts[span] - start, ends[span] - start], 0, length)
            rows.append([span, np.full(len(span), turn), *offsets, (offsets[0] == length) | (span == last)])
        places, numbers, answer_from, answer_to, stops = np.concatenate(rows, axis=1)
        ids = np.array(encoding.input_ids)
        return Tokens(text, count_images(turns), ids, places, numbers, answer_from, answer_to, stops.astype(bool))

    def locate_answers(self, turns: list[Turn]) -> tuple[str, dict[int, tuple[int, int]]]:
        """The rendered text, and where each answer's lead and text start. A search could find it in a question."""
        answers = {index: turn["text"] for index, turn in enumerate(turns) if turn["role"] == "assistant"}
        blanked = [Turn(role="assistant", text=PLACEHOLDER) if i in answers else turn for i, turn in enumerate(turns)]
        text, *pieces = self.render(blanked).split(PLACEHOLDER)
        starts = {}
        for (index, answer), piece in zip(answers.items(), pieces, strict=False):
            if piece.startswith(self.tail):
                # Reasoning models' templates lead only the last answer with an empty thought.
                starts[index] = len(text.removesuffix(self.lead)), len(text)
            text += answer + piece
        if len(starts) != len(answers) or text != self.render(turns):
            raise BadRecord("the chat template rewrites an answer, or frames it unlike the others")
        return text, starts

    def expand(self, text: str, images: list[np.ndarray]) -> np.ndarray:
        """The ids that the processor would give, from those that it gives each image alone.

        An image is put in as text, since Gemma's line breaks around it merge with their neighbours. Its long runs of
        one token go in as one, and are repeated afterwards.
        """
        if not images:
            return np.array(self.encode(text).input_ids)
        first, *pieces = text.split(self.processor.image_token)
        if len(pieces) != len(images):
            raise BadRecord(f"the chat template drops images: it shows {len(pieces)} of {len(images)}")
        expansions = [self.expansion(image.astype(np.int32).tobytes()) for image in images]
        filled = first + "".join(own + piece for (own, _), piece in zip(expansions, pieces, strict=True))
        ids = np.array(self.encode(filled).input_ids)
        widths = np.ones_like(ids)
        widths[ids == self.image_token_id] = np.concatenate([runs for _, runs in expansions])
        return np.repeat(ids, widths)

    def read_expansion(self, image: bytes) -> tuple[str, np.ndarray]:
        """An image's text with each run of image tokens as one, and the runs' lengths."""
        ids = np.frombuffer(image, np.int32)
        is_image = ids == self.image_token_id
        kept = np.flatnonzero(~(is_image & np.concatenate([[False], is_image[:-1]])))
        text = self.tokenizer.decode(ids[kept].tolist(), clean_up_tokenization_spaces=False)
        return text, np.diff(kept, append=len(ids))[is_image[kept]]


def template_text(template: str) -> str:
    shipped = {path.stem: path for path in TEMPLATES.glob("*.jinja")}
    if template in shipped:
        return shipped[template].read_text(encoding="utf-8")
    if "{" not in template:
        raise VisgainError(f"no chat template is named {template!r}: give {' or '.join(shipped)}, or Jinja text")
    return template
