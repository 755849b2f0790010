"""A tiny vision tower and a tiny language model, each pretrained apart from the other, for `align` to join."""

import random
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import ByteLevelBPETokenizer
from torch.nn.functional import cross_entropy

from visgain.evaluation.benchmark import SHORT_ANSWER
from visgain.evaluation.benchmarks.blind_faith import INSTRUCTION, WARNING
from visgain.evaluation.benchmarks.chair import PROMPT
from visgain.loops import progress
from visgain.recipes.conversations import as_text
from visgain.recipes.habits import NAMES, Scene, Writer, caption, draw, random_scene, sometimes_spoilt
from visgain.recipes.scenes import COLOURS

LAYERS: Any = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 3, "num_attention_heads": 4}
PIXELS, BATCH, LEARNING_RATE = 32, 32, 3e-3
TOWER_EPOCHS = 6
BLIND = 0.1  # the share of texts whose notes say nothing, from which the model learns its prior
ASKED, END, UNKNOWN, EMPTY = "\nA:\n", "<end>", "[?]", "[]"
NOTES = [UNKNOWN, EMPTY, *(f"[{shape} {colour}]" for shape, colour in product(NAMES, COLOURS))]
TEMPLATE = (
    "{% for m in messages %}{{ m['content'] + (" + f"{ASKED!r} if m['role'] == 'user' else {END!r}" + ") }}{% endfor %}"
)
# A token each, which halves the work.
FIXED_PHRASES = [PROMPT, SHORT_ANSWER, WARNING, INSTRUCTION, " in the image?", "Is there", ASKED]
IGNORED = -100


def fit(label: str, model: torch.nn.Module, loss_of_a_batch: Callable[[], torch.Tensor], steps: int) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, steps // 20, steps)
    for _ in progress(range(steps), label, "steps", steps):
        loss_of_a_batch().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


def pretrain_tower(folder: Path, count: int, rng: random.Random) -> None:
    """On `count` scenes, with a patch for each place. It learns shape and colour at the layer that LLaVA reads."""
    transformers.set_seed(rng.getrandbits(32))
    processor = transformers.SiglipImageProcessorPil(size={"height": PIXELS, "width": PIXELS})
    scenes = [random_scene(rng) for _ in range(count)]
    images = (sometimes_spoilt(draw(scene, rng)[0], rng) for scene in scenes)
    pixels = torch.cat([processor(image, return_tensors="pt")["pixel_values"] for image in images])
    kinds = [None, *NAMES, *COLOURS]
    labels = torch.tensor(
        [
            [[kinds.index(getattr(thing, part, None)) for thing in scene] for part in ("shape", "colour")]
            for scene in scenes
        ]
    )
    config = transformers.SiglipVisionConfig(image_size=PIXELS, patch_size=PIXELS // 2, vision_use_head=False, **LAYERS)
    tower, head = transformers.SiglipVisionModel(config), torch.nn.Linear(config.hidden_size, 2 * len(kinds))

    def loss() -> torch.Tensor:
        batch = torch.randint(count, (BATCH,))
        states = tower(pixels[batch], output_hidden_states=True).hidden_states[-2]
        return cross_entropy(head(states).unflatten(-1, (len(kinds), 2)).permute(0, 2, 3, 1), labels[batch])

    fit("tower", torch.nn.ModuleList([tower, head]), loss, max(1, TOWER_EPOCHS * count // BATCH))
    transformers.logging.disable_progress_bar()
    tower.save_pretrained(folder)
    processor.save_pretrained(folder)


def pretrain_language(folder: Path, count: int, writer: Writer) -> None:
    """On `count` texts by the writer, and no image: notes on the four places stand where an image later will."""
    transformers.set_seed(writer.rng.getrandbits(32))
    pieces = ByteLevelBPETokenizer()
    sample = (text for _ in range(1000) for exchange in any_text(writer)[1] for text in exchange)
    pieces.train_from_iterator(sample, 1000, show_progress=False, special_tokens=[END])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=pieces._tokenizer, eos_token=END, pad_token=END, chat_template=TEMPLATE
    )
    tokenizer.add_tokens([*NOTES, *FIXED_PHRASES])
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=512, **LAYERS)
    config.bos_token_id, config.eos_token_id = None, tokenizer.eos_token_id
    model = transformers.LlamaForCausalLM(config)

    def example() -> torch.Tensor:
        """A row of ids and a row of labels. Only answers carry loss."""
        ids, labels = [], []
        notes, exchanges = any_text(writer)
        for number, (asked, answer) in enumerate(exchanges):
            before, after = tokenizer([notes * (not number) + asked, answer]).input_ids
            ids += before + after
            labels += [IGNORED] * len(before) + after
        return torch.tensor([ids, labels]).T

    def loss() -> torch.Tensor:
        rows = sorted((example() for _ in range(BATCH)), key=len)
        total = torch.zeros(())
        for alike in (rows[: BATCH // 2], rows[BATCH // 2 :]):  # which halves the padding
            ids, labels = torch.nn.utils.rnn.pad_sequence(alike, True, IGNORED).unbind(-1)
            states = model.model(ids[:, :-1].clamp(min=0), use_cache=False).last_hidden_state
            wanted = labels[:, 1:] != IGNORED
            total = total + cross_entropy(model.lm_head(states[wanted]), labels[:, 1:][wanted])
        return total

    fit("language", model, loss, max(1, count // BATCH))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def any_text(writer: Writer) -> tuple[str, list[tuple[str, str]]]:
    """The notes on a new scene, and then its caption or a conversation, in the pieces that TEMPLATE would join."""
    scene, kind = random_scene(writer.rng), writer.rng.random()
    notes = UNKNOWN * len(scene) if writer.rng.random() < BLIND else notes_on(scene)
    if kind < 0.15:
        return notes, [("", caption(scene) + "\n")]
    exchanges = [(PROMPT, as_text(writer.description(scene)))] if kind < 0.45 else writer.questions(scene)
    return notes + "\n", [(asked + ASKED, answer + END) for asked, answer in exchanges]


def notes_on(scene: Scene) -> str:
    return "".join(f"[{thing.shape} {thing.colour}]" if thing else EMPTY for thing in scene)
