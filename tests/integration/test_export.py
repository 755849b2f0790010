import io
import json
import runpy

import datasets
import numpy as np
import pytest
import webdataset
from PIL import Image
from transformers import AutoProcessor, Trainer, TrainingArguments

import visgain
from tests import tiny
from tests.exported import expected_examples, labelled
from tests.layouts import layouts
from tests.plain import Plain, load_processor
from tests.samples import MIXED, parquet, picture, png, read_lines, record, rows
from visgain import VisgainError
from visgain.exporting.collator import Collator


def load(out):
    return datasets.load_dataset(str(out), split="train", cache_dir=out.parent / "datasets")


@pytest.mark.parametrize("name", ["kept.json", "kept.jsonl"])
def test_llava_has_the_kept_records_as_they_came(score_and_mask, tmp_path, images, name):
    extra = {"note": {"é": [1, 2.5, None, 10**30]}, "markup": "<script>=1+1"}
    records = [entry | extra for entry in [*MIXED, *layouts(images).values()]]
    run, out = score_and_mask(records), tmp_path / name
    assert visgain.export(run.root, "llava", out)["records"] < len(records)
    visgain.export(run.root, "llava", whole := tmp_path / "whole" / name, arm="full")
    read = read_lines if name.endswith("l") else lambda path: json.loads(path.read_text())
    assert read(out) == [records[row["position"]] for row in rows(run.mask("vig"))]
    assert read(whole) == records
    assert list(whole.parent.iterdir()) == [whole]


def test_images_that_were_bytes_become_files_beside_a_llava_export(tmp_path, idefics3):
    (data := tmp_path / "data.parquet").write_bytes(parquet([record({"bytes": png(1), "path": "x.png"}, "?", "Red.")]))
    visgain.score(data, None, tmp_path / "run", model=idefics3)
    visgain.export(tmp_path / "run", "llava", tmp_path / "kept.json")
    [entry] = json.loads((tmp_path / "kept.json").read_text())
    assert (tmp_path / entry["image"]).read_bytes() == png(1)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_hf_labels_are_the_active_tokens_and_trainer_gives_our_loss(
    score_and_mask, tiny_model, tmp_path, family, monkeypatch
):
    monkeypatch.setattr("visgain.exporting.formats.SHARD_RECORDS", 3)
    run, out = score_and_mask(model=tiny_model(family)), tmp_path / "out"
    visgain.export(run.root, "hf", out)
    own, data = runpy.run_path(out / "collator.py"), load(out)
    assert not {"messages", "text", "prompt", "conversations", "input_ids"} & set(
        data.column_names
    )  # a stock collator's
    collator = own["Collator"](load_processor(out / "processor"))
    assert list(map(labelled, collator(list(data))["labels"].tolist())) == expected_examples(run, tiny_model(family))

    arguments = TrainingArguments(
        tmp_path / "trainer",
        per_device_train_batch_size=1,
        gradient_accumulation_steps=len(data),
        max_steps=1,
        remove_unused_columns=False,
        use_cpu=True,
        save_strategy="no",
    )
    trainer = Trainer(Plain(tiny_model(family)).model, arguments, collator, data, compute_loss_func=own["step_loss"])
    ours = visgain.train(run.root, settings={"model.device": "cpu"})["loss"]
    assert [trainer.train().training_loss] == pytest.approx(ours, rel=1e-4)


def test_an_export_for_another_model_has_its_tokens_and_fits_no_other(score_and_mask, tiny_model, idefics3, tmp_path):
    run, other = score_and_mask(), tiny_model("gemma3")
    done = visgain.export(run.root, "hf", tmp_path / "out", model=other)
    records = list(load(tmp_path / "out"))
    batch = Collator(load_processor(other))(records)
    assert (batch["labels"] != -100).sum() == done["tokens_active"]
    ours = visgain.train(run.root, model=other, settings={"model.device": "cpu"})["loss"]
    assert [Plain(other).model(**batch).loss.item()] == pytest.approx(ours, rel=1e-4)
    with pytest.raises(ValueError, match="has other tokens here"):
        Collator(AutoProcessor.from_pretrained(idefics3))([row for row in records if not row["images"]])


def test_webdataset_is_read_by_the_library_by_the_collator_and_by_visgain(score_and_mask, idefics3, tmp_path, ingested):
    run, out = score_and_mask([entry | {"id": "v1.5"} for entry in MIXED]), tmp_path / "out"
    visgain.export(run.root, "webdataset", out)
    samples = webdataset.WebDataset(sorted(map(str, out.glob("data/*.tar"))), shardshuffle=False).decode("pil")
    records = [sample["json"] | {"images": [sample[name] for name in sample["json"]["images"]]} for sample in samples]
    labels = Collator(AutoProcessor.from_pretrained(out / "processor"))(records)["labels"]
    assert list(map(labelled, labels.tolist())) == expected_examples(run, idefics3)
    kept = [rows(run.records)[row["position"]]["key"] for row in rows(run.mask("vig"))]
    assert [row["key"] for row in rows(ingested(data=out / "data").records)] == kept


def test_swift_and_llamafactory_hold_the_active_tokens(score_and_mask, llava, tmp_path):
    run = score_and_mask(model=llava)
    for to in ("swift", "llamafactory"):
        visgain.export(run.root, to, tmp_path / to, model=llava)
    expected = expected_examples(run, llava)
    assert (
        list(map(labelled, datasets.load_from_disk(tmp_path / "llamafactory/tokenized")["train"]["labels"])) == expected
    )
    for row, example in zip(read_lines(tmp_path / "swift" / "train.jsonl"), expected, strict=True):
        pairs = [pair for turn in row["messages"][1::2] for pair in zip(*turn["content"].values(), strict=True)]
        assert [token for token, scale in pairs if scale] == list(example.values())


def test_trainers_see_the_image_that_the_scorer_saw(score_and_mask, idefics3, images, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    picture(0).rotate(90, expand=True).save(images / "sideways.png", exif=exif)
    Image.new("RGBA", (40, 40)).save(images / "clear.png")
    run = score_and_mask([record(["sideways.png", "clear.png", "b.png"], "What?", "Red.")])
    visgain.export(run.root, "swift", tmp_path / "out", model=idefics3)
    upright, clear, same = read_lines(tmp_path / "out" / "train.jsonl")[0]["images"]
    assert (np.asarray(Image.open(upright).convert("RGB")) == np.asarray(picture(0))).all()
    assert (np.asarray(Image.open(clear).convert("RGB")) == 255).all()
    with io.FileIO(same) as file:
        assert file.read() == (images / "b.png").read_bytes()


def test_an_export_is_cut_as_the_scores_were(score_and_mask, idefics3, tmp_path):
    long = "A red circle. " * 30
    records = [record(["a.png", "b.png"], "<image>?", "Red.", "<image>?", long), record(None, "?", "No.", "?", long)]
    run = score_and_mask(records, settings={"model.max_length": 50})
    assert visgain.export(run.root, "swift", tmp_path / "out", model=idefics3)["cut"] == 2
    lines = read_lines(tmp_path / "out" / "train.jsonl")
    assert [(len(row["messages"]), len(row["images"])) for row in lines] == [(2, 1), (2, 0)]


def test_an_export_replaces_nothing_and_refuses_what_a_trainer_would_get_wrong(
    score_and_mask, idefics3, tmp_path, images
):
    run = score_and_mask()
    for to, out in (("llava", tmp_path / "records.json"), ("hf", images)):
        with pytest.raises(VisgainError, match="already exists"):
            visgain.export(run.root, to, out)
    visgain.select(run.root, settings={"arms.vig.tokens": "paper"})
    with pytest.raises(VisgainError, match="puts loss on stop tokens"):
        visgain.export(run.root, "swift", tmp_path / "out", model=idefics3)
    with pytest.raises(VisgainError, match="another number of image tokens"):
        visgain.export(
            run.root,
            "llamafactory",
            tmp_path / "out",
            model=idefics3,
            settings={"train.image_options": {"resample": 1}},
        )
    for to in ("swift", "llamafactory"):
        with pytest.raises(VisgainError, match="name the model to train with --model"):
            visgain.export(run.root, to, tmp_path / "out")
    assert not (tmp_path / "out").exists()
