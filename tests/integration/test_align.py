"""The first stage: published weights give their own code's losses, and a new projector learns from captions."""

import json
import os
import shutil

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy
from transformers import AutoModelForImageTextToText, AutoProcessor, CLIPImageProcessorPil
from typer.testing import CliRunner

import visgain
from tests.published import CLIP, CLIP_IMAGES, PROJECTOR, SHARE, SHARE_TOWER, SIGLIP, SMOLLM, VICUNA
from tests.samples import MIXED, picture, record, write_json
from visgain import VisgainError
from visgain.aligning.align import align_model
from visgain.cli import app
from visgain.data.records import Turn
from visgain.models.forward import Row, token_losses
from visgain.models.loading import load_vlm
from visgain.models.views import encode_views, prepare_view, tokenize
from visgain.settings import ModelSettings, parse_settings

CAPTIONS = {"a.png": "A red circle.", "b.png": "The image shows two blue squares.", "c.png": "A star."}
LLAVA = CLIP, VICUNA.format("7b"), PROJECTOR.format("7b")


@pytest.fixture(autouse=True)
def among_the_models(published, monkeypatch):
    monkeypatch.chdir(published.root)


@pytest.fixture
def captions(tmp_path):
    return write_json(tmp_path / "captions.json", [record(name, "Ignored?", text) for name, text in CAPTIONS.items()])


@pytest.mark.parametrize(("recipe", "names"), [("llava-1.5-7b", LLAVA), ("sharegpt4v-7b", (SHARE_TOWER, SHARE, SHARE))])
def test_published_weights_give_the_losses_of_llavas_own_recipe(published, tmp_path, recipe, names):
    model = visgain.align(*names[:2], tmp_path / "model", projector=names[2])["path"]
    vlm, image = load_vlm(ModelSettings(name=str(model))), picture(1, (60, 44))
    encode_views(vlm, views := [prepare_view(vlm, image)])
    tokens = tokenize(
        vlm, [Turn(role="user", text="<image>What is it?"), Turn(role="assistant", text="A star.")], views
    )
    assert vlm.family
    assert tokens.text.endswith("USER: <image>\nWhat is it? ASSISTANT: A star.</s>")
    assert (tokens.ids[0], tokens.ids[-1]) == (1, 2)

    tower, projector, llama = published.parts[recipe]
    (square := Image.new("RGB", (60, 60), (122, 116, 104))).paste(image, (0, 8))
    pixels = CLIPImageProcessorPil(**CLIP_IMAGES)(square, return_tensors="pt").pixel_values
    ids = torch.from_numpy(tokens.ids)
    embeddings = llama.get_input_embeddings()(ids % 352)
    embeddings[ids == 352] = projector(tower(pixels, output_hidden_states=True).hidden_states[-2][0, 1:])
    expected = cross_entropy(
        llama(inputs_embeds=embeddings[None]).logits[0, tokens.places - 1], ids[tokens.places], reduction="none"
    )
    extra = token_losses(vlm, [Row(tokens, views, tokens.places)]) - expected
    assert -1e-4 < extra.min() <= extra.max() < 8 / 352  # the most that the new rows of the vocabulary can add
    vlm.model.lm_head.register_forward_hook(lambda *seen: seen[2][:, :352])
    torch.testing.assert_close(token_losses(vlm, [Row(tokens, views, tokens.places)]), expected, atol=1e-4, rtol=0)


def test_only_the_projector_learns_and_from_bare_captions_of_cropped_images(tmp_path, images, captions):
    start = visgain.align(*LLAVA[:2], tmp_path / "start", projector=LLAVA[2])["path"]
    command = ["align", *LLAVA[:2], "--projector", LLAVA[2], "--data", captions, "--images", images]
    printed = CliRunner().invoke(app, list(map(str, [*command, "--out", tmp_path / "end", "--set", "align.epochs=20"])))
    assert "records 3, steps 20" in printed.output
    losses = json.loads((tmp_path / "end" / "training.json").read_text())["loss"]
    assert losses[-1] < losses[0]

    model, processor = (
        AutoModelForImageTextToText.from_pretrained(start),
        AutoProcessor.from_pretrained(start, backend="pil"),
    )
    expected = []
    for name, text in CAPTIONS.items():
        inputs = processor(Image.open(images / name), f"<image>{text}\n", do_pad=False, return_tensors="pt")
        expected.append(cross_entropy(model(**inputs).logits[0, 16:-1], inputs.input_ids[0, 17:], reduction="none"))
    assert losses[0] == pytest.approx(torch.cat(expected).mean().item(), abs=1e-4)
    before, after = (load_file(tmp_path / name / "model.safetensors") for name in ("start", "end"))
    assert ["projector" in name for name in before if not torch.equal(before[name], after[name])] == [True] * 4
    assert AutoProcessor.from_pretrained(tmp_path / "end").image_processor.do_pad


@pytest.mark.parametrize("dual_attention", [False, True])
def test_a_language_models_own_template_takes_images(tmp_path, images, captions, score, dual_attention):
    settings = {"align.dual_attention": dual_attention}
    model = visgain.align(SIGLIP, SMOLLM, tmp_path / "model", data=captions, images=images, settings=settings)["path"]
    vlm = load_vlm(ModelSettings(name=str(model)))
    assert (vlm.dual_attention, vlm.soft_image, bool(vlm.family)) == (dual_attention, None, True)
    assert vlm.model.lm_head.weight is vlm.model.get_input_embeddings().weight
    expected = "<|im_start|>user\nSee <image>\n{{ this }}<|im_end|>\n<|im_start|>assistant\n"
    assert vlm.chat.prompt([Turn(role="user", text="See <image>{{ this }}")]) == expected
    assert vlm.processor.apply_chat_template([{"role": "user", "content": "Hi"}]) == "<|im_start|>user\nHi<|im_end|>\n"
    assert score(model=model).done["scored"] == 8


def test_a_stopped_alignment_goes_on_with_two_ranks_and_leaves_no_features(tmp_path, images, captions, capfd):
    own = {"vision": SIGLIP, "language": SMOLLM, "data": captions, "images": images, "epochs": 4, "batch_size": 2}

    def align(name, on_loss=print, **changes):
        return align_model("a", parse_settings({"align": {"a": own | changes}}), tmp_path / name, on_loss)["loss"]

    def stop(loss):
        if loss == expected[2]:
            raise KeyboardInterrupt

    expected = align("whole")
    with pytest.raises(KeyboardInterrupt):
        align("stopped", stop, checkpoint_minutes=0)
    assert not (tmp_path / "stopped").exists()
    assert align("stopped", processes=2) == pytest.approx(expected, rel=1e-4)
    assert "Going on from step" in capfd.readouterr().err
    assert [entry for entry in visgain.list_cache() if entry["kind"] == "features"] == []


class Trap:
    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_projector_that_would_run_code_or_is_cut_short_is_refused(tmp_path):
    (trap := Trap()).path = str(tmp_path / "sprung")
    file = shutil.copytree(LLAVA[2], tmp_path / "projector") / "mm_projector.bin"
    for spoil in (lambda: file.write_bytes(file.read_bytes()[:-200]), lambda: torch.save({"a": trap}, file)):
        spoil()
        with pytest.raises(VisgainError, match="damaged, or holds more than weights"):
            visgain.align(*LLAVA[:2], tmp_path / "model", projector=file)
    assert {path.name for path in tmp_path.iterdir()} == {"projector", "cache"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"projector": PROJECTOR.format("13b")}, "leads from 16 to 40 dimensions, and these models have 16 and 32"),
        ({"projector": LLAVA[1]}, "holds no two-layer projector"),
        ({"projector": None}, "give `data` to train one, or `projector`"),
        ({"vision": SMOLLM}, "must be CLIP or SigLIP"),
        ({"language": CLIP}, "can't load the model|no stop token"),
        ({"out": CLIP}, "already exists"),
        ({"settings": {"align.epocs": 2}}, r"align\.epocs: no such setting"),
        ({"data": "absent.json"}, r"absent\.json"),
    ],
)
def test_parts_that_do_not_fit_are_named(tmp_path, changes, message):
    arguments = dict(zip(("vision", "language", "projector"), LLAVA, strict=True)) | {"out": tmp_path / "model"}
    with pytest.raises(VisgainError, match=message):
        visgain.align(**arguments | changes)
    assert not (tmp_path / "model").exists()


def test_conversations_are_not_taken_for_captions(tmp_path, images):
    with pytest.raises(VisgainError, match="not a caption: it has"):
        visgain.align(SIGLIP, SMOLLM, tmp_path / "model", data=write_json(tmp_path / "mix.json", MIXED), images=images)
