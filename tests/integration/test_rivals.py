"""VCD, PAI, VAR and LACING against their formulas, and against plain decoding at their neutral settings."""

import shutil
from collections import Counter

import numpy as np
import polars as pl
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText

import visgain
from tests import formulas, tiny
from tests.benchmark_files import official
from tests.formulas import WrittenOut, plausible
from tests.samples import MIXED, picture, rows
from visgain import VisgainError
from visgain.analysis.attention import Shares
from visgain.data.shards import Shards
from visgain.decoding.answering import answer_groups
from visgain.decoding.methods import Decoder, make_decoder, noise_weights, random_for
from visgain.decoding.requests import Request
from visgain.evaluation.generate import as_requests
from visgain.models.chat import template_text
from visgain.models.features import Features
from visgain.models.forward import Row, token_losses
from visgain.models.lacing import add_soft_image, switch_on_dual_attention
from visgain.models.loading import load_vlm
from visgain.models.views import encode_views, prepare_view, tokenize
from visgain.settings import GenerateSettings, ModelSettings
from visgain.training import loss

# By image, with the most tokens of each answer: they end at different steps, so that slots change hands.
ASKED = {
    "1": {"What colour is the star at the top left?": 3, "Is there a circle?": 6, "Is there a star?": 2},
    None: {"What is red?": 4},
    "2": {"What?": 5, "What? ASSISTANT: Red": 3},  # in Vicuna's template, the first is a prefix of the second
}
QUESTIONS = [(question, key and picture(int(key)), key) for key, own in ASKED.items() for question in own]
EVERY_LAYER = (0, None)


def loaded(model, lacing=False, dtype="float32"):
    vlm = load_vlm(ModelSettings(name=str(model), device="cpu", dtype=dtype))
    if lacing:
        torch.manual_seed(0)
        switch_on_dual_attention(vlm)
        add_soft_image(vlm)
    return vlm


def written_out(model, **options):
    return WrittenOut(model, template_text("vicuna_v1") if "llava" in model.name else None, **options)


def decode(vlm, decoding="greedy", batch_size=4, decoder=None, **own):
    """For each question, its tokens and each stream's logits at each of them."""
    decoder = decoder or make_decoder(vlm, GenerateSettings(decoding=decoding, **({decoding: own} if own else {})))
    features, seen, choose = Features(vlm, 1), {question: [] for question, *_ in QUESTIONS}, decoder.choose

    def noting(logits, requests):
        for request, own in zip(requests, logits.split(decoder.streams), strict=True):
            seen[request.key].append(own)
        return choose(logits, requests)

    decoder.choose = noting
    tables = (
        pl.DataFrame({"key": list(own), "prompt": list(own), "limit": list(own.values()), "image": key})
        for key, own in ASKED.items()
    )
    groups = [as_requests(table, features, lambda key: picture(int(key)), decoder) for table in tables]
    return {done.key: (done.written, seen[done.key]) for done in answer_groups(features, groups, batch_size, decoder)}


def tokens_of(answers):
    return {question: written for question, (written, _) in answers.items()}


def assert_follows(answers, formula):
    """`formula` gives, for a question and the tokens so far, each stream's logits and the scores that decide."""
    for question, image, key in QUESTIONS:
        written, logits = answers[question]
        for step, token in enumerate(written):
            *expected, scores = formula(question, image, key, written[:step])
            torch.testing.assert_close(logits[step], torch.stack(expected), atol=2e-4, rtol=0)
            assert token == scores.argmax()


def test_the_noise_schedule_has_the_published_values():
    assert [*noise_weights(500), *noise_weights(999)] == pytest.approx([0.8630, 0.5052, 0.2850, 0.9585], abs=1e-4)


@pytest.mark.parametrize("family", ["idefics3", "llava"])
def test_vcd_follows_its_formula(tiny_model, family):
    vlm, plain = loaded(tiny_model(family)), written_out(tiny_model(family))

    def formula(question, image, key, written):
        ids, pixels = plain.prompt(question, image)
        noisy = None
        if image:
            signal, noise = noise_weights(700)
            noisy = signal * pixels + noise * torch.from_numpy(
                random_for(3, key).standard_normal(pixels.shape, np.float32)
            )
        own, other = (plain.logits(ids + written, each) for each in (pixels, noisy))
        return own, other, plausible(4 * own - 3 * other, own, 0.3)

    settings = {"alpha": 3, "beta": 0.3, "noise_step": 700, "temperature": 0, "seed": 3}
    assert_follows(answers := decode(vlm, "vcd", **settings), formula)
    assert tokens_of(answers) != tokens_of(decode(vlm))  # which also reads no features that were saved with noise
    assert_follows(decode(vlm, "vcd", **settings), formula)  # now from those


def test_vcd_samples_from_its_plausible_tokens_whatever_the_batch(idefics3):
    own, other = torch.tensor([0.5, 0.3, 0.19, 0.01]).log(), torch.tensor([0.5, 0.1, 0.3999, 0.0001]).log()
    requests = [Request(str(number), "", np.empty(0), [], 1) for number in range(4000)]
    drawn = Counter(Decoder(weight=2, cutoff=0.1, temperature=1).choose(torch.stack([own, other] * 4000), requests))
    odds = np.array([0.5**2 / 0.5, 0.3**2 / 0.1, 0.19**2 / 0.3999, 0])
    assert [drawn[token] / 4000 for token in range(4)] == pytest.approx(odds / odds.sum(), abs=0.02)
    assert not drawn[3]
    vlm = loaded(idefics3)
    assert tokens_of(decode(vlm, "vcd", 1)) == tokens_of(decode(vlm, "vcd", 6)) != tokens_of(decode(vlm, "vcd", seed=1))


@pytest.mark.parametrize(("family", "lacing"), [("idefics3", False), ("llava", False), ("llava", True)])
def test_pai_follows_its_formula(tiny_model, family, lacing):
    vlm, plain = loaded(tiny_model(family), lacing), written_out(tiny_model(family))
    base, layers = (formulas.dual if lacing else formulas.usual), range(1 if family == "idefics3" else 0, 2)

    def formula(question, image, key, written):
        ids, pixels = plain.prompt(question, image)
        own = plain.logits(ids + written, pixels, formulas.pai_rule(0.8, layers, len(ids), base))
        other = plain.logits([id for id in ids if id != vlm.chat.image_token_id] + written, None, base)
        with_image, without = own.log_softmax(0), other.log_softmax(0)
        return own, other, plausible(without + 3 * (with_image - without), with_image, 0.1)

    assert_follows(answers := decode(vlm, "pai", alpha=0.8, gamma=3, layers=(layers.start, None)), formula)
    assert tokens_of(answers) != tokens_of(decode(vlm))


def test_var_follows_its_formula(llava):
    vlm, plain, changed = loaded(llava), written_out(llava), []

    def formula(question, image, key, written):
        ids, pixels = plain.prompt(question, image)
        rule = formulas.var_rule(plain, 0.6, [3, 17], 1.3, [0], len(ids), changed)
        return [plain.logits(ids + written, pixels, rule)] * 2

    assert_follows(answers := decode(vlm, "var", dimensions=[3, 17], threshold=1.3, layers=(0, -1)), formula)
    assert 0.01 < np.mean(changed) < 0.99
    question = QUESTIONS[0][0]
    assert (answers[question][1][0] - decode(vlm)[question][1][0]).abs().max() > 0.01


def test_sinks_are_found_in_a_new_backbone_whose_ordinary_tokens_lean_the_same_way(llava):
    def facts(**own):
        return make_decoder(vlm, GenerateSettings(decoding="var", var={"layers": EVERY_LAYER} | own)).facts

    vlm = loaded(llava)
    table, first = vlm.model.get_input_embeddings().weight, vlm.chat.tokenizer.bos_token_id
    table[:], table[:, 5] = 1000, 3000  # so large that no layer changes them
    for message, own in {"is 32 wide": {"dimensions": [32]}, "has 2 layers": {"layers": (2, -1)}}.items():
        with pytest.raises(VisgainError, match=message):
            facts(**own)
    table[first] = 1000
    with pytest.raises(VisgainError, match="no sink dimension"):
        facts()
    table[first], table[first, [5, 20]] = 0, torch.tensor([4000.0, -3000.0])
    sink, ordinary = 32**0.5 * 4 / 5, 3 / (40 / 32) ** 0.5
    assert (facts()["dimensions"], facts()["threshold"]) == ([5, 20], pytest.approx((sink + ordinary) / 2, abs=0.06))


@pytest.mark.parametrize("family", ["idefics3", "llava"])
def test_lacings_guidance_follows_its_formula(tiny_model, family):
    vlm, plain = loaded(tiny_model(family), lacing=True), written_out(tiny_model(family), rule=formulas.dual)

    def formula(question, image, key, written):
        ids, pixels = plain.prompt(question, image)
        logits = []
        for plain.soft_image in (None, vlm.soft_image):
            logits.append(plain.logits(ids + written, pixels))
        return *logits, logits[1] + 2.5 * (logits[0] - logits[1])

    assert_follows(answers := decode(vlm, "lacing", guidance=2.5), formula)
    assert tokens_of(answers) != tokens_of(decode(vlm, "lacing", guidance=1)) == tokens_of(decode(vlm))


@pytest.mark.parametrize(
    "family", [each for each in tiny.FAMILIES if getattr(each, "values", [each])[0] not in tiny.PLAIN]
)
def test_neutral_settings_give_plain_decoding_and_others_do_not(tiny_model, family):
    vlm = loaded(tiny_model(family))
    greedy, sinks = decode(vlm), {"dimensions": [3, 17], "threshold": 1.3, "layers": EVERY_LAYER, "image_share": 0}
    neutral = {
        "vcd": {"alpha": 0, "temperature": 0},
        "pai": {"alpha": 0, "gamma": 1, "layers": EVERY_LAYER},
        "var": {"moved": 0, **sinks},
    }
    for method, own in neutral.items():
        torch.testing.assert_close(decode(vlm, method, **own), greedy, atol=2e-4, rtol=0)
    question = QUESTIONS[0][0]
    for method, own in {"vcd": {"seed": 0}, "pai": {"layers": EVERY_LAYER}, "var": sinks}.items():
        assert (decode(vlm, method, **own)[question][1][0] - greedy[question][1][0]).abs().max() > 1e-3, method
    switch_on_dual_attention(vlm)
    add_soft_image(vlm)
    torch.testing.assert_close(decode(vlm, "lacing", 1), decode(vlm, "lacing", 5), atol=2e-4, rtol=0)


@pytest.mark.parametrize("method", ["vcd", "pai", "var", "lacing"])
def test_bfloat16_gives_nearly_the_same_logits(llava, method):
    own = {"pai": {"layers": EVERY_LAYER}, "var": {"layers": EVERY_LAYER, "dimensions": [3], "threshold": 9}}.get(
        method, {}
    )
    firsts = []
    for dtype in ("float32", "bfloat16"):
        firsts.append(decode(loaded(llava, lacing=True, dtype=dtype), method, **own)[QUESTIONS[0][0]][1][0].float())
    assert (firsts[0] - firsts[1]).abs().mean() < 2**-6  # the step between two bfloat16 logits of 2 to 4


def test_attention_shares_equal_those_of_eager_attention(llava):
    vlm, plain, expected = loaded(llava), written_out(llava), []
    answers = decode(vlm, decoder=Decoder(steering=(shares := Shares(vlm))))
    plain.model.get_decoder().set_attn_implementation("eager")
    for question, image, _ in QUESTIONS:
        ids, pixels = plain.prompt(question, image)
        whole = torch.tensor([ids + answers[question][0][:-1]])
        layers = torch.cat(
            plain.model(input_ids=whole, pixel_values=pixels, output_attentions=True).attentions
        ).detach()
        expected.append(layers[:, :, len(ids) - 1 :, plain.is_image].sum(-1).mean(1))
    pooled = torch.cat(expected, 1).numpy()
    found = shares.summary()
    assert found["tokens"] == pooled.shape[1]
    assert found["mean"] + found["std"] == pytest.approx([*pooled.mean(1), *pooled.std(1)], abs=1e-5)


@pytest.mark.parametrize("family", ["idefics3", "llava"])
def test_dual_attention_and_the_soft_image_give_the_formulas_losses_and_gradients(ingested, tiny_model, family):
    run, vlm = ingested(MIXED[:8]), loaded(tiny_model(family), lacing=True)
    plain, shards = written_out(tiny_model(family), rule=formulas.dual), Shards(run.images)
    soft_image = vlm.soft_image.detach().clone().requires_grad_()
    vlm.language_model.requires_grad_()
    views = {key: prepare_view(vlm, shards.image(key)) for key in shards.index}
    encode_views(vlm, views.values())
    batch, expected = [], []
    for number, record in enumerate(rows(run.records)):
        plain.soft_image = soft_image if number in (1, 4) else None
        own = [views[key].softened() if number in (1, 4) else views[key] for key in record["images"]]
        tokens, first = tokenize(vlm, record["turns"], own), 2 if number == 5 else None  # before its second image
        batch.append(Row(tokens, own, tokens.places[:first]))
        expected.append(plain.losses(record["turns"], list(map(shards.image, record["images"])))[1][:first])
    torch.testing.assert_close(found := token_losses(vlm, batch), wanted := torch.cat(expected), atol=2e-4, rtol=0)
    (found.mean() + wanted.mean()).backward()
    ours, theirs = ([each.grad for each in model.get_decoder().parameters()] for model in (vlm.model, plain.model))
    torch.testing.assert_close([*ours, vlm.soft_image.grad], [*theirs, soft_image.grad], atol=1e-4, rtol=1e-3)


def test_an_arm_with_lacing_is_trained_saved_and_asked_with_it(score, idefics3, tmp_path, monkeypatch):
    run, softened, losses = score([each for each in MIXED if "image" in each]), [], loss.token_losses

    def noting(vlm, batch):
        softened.extend(row.views[0].is_soft for row in batch)
        return losses(vlm, batch)

    monkeypatch.setattr(loss, "token_losses", noting)
    visgain.select(run.root, arm="dual", keep=1, settings={"arms.dual.lacing": True})
    settings = {"train.epochs": 40, "train.learning_rate": 1e-3, "train.micro_batch_size": 8}
    model = visgain.train(run.root, arm="dual", settings=settings)["path"]
    assert np.mean(softened) == pytest.approx(0.1, abs=0.04)
    vlm = loaded(model)
    assert vlm.dual_attention
    assert torch.equal(vlm.soft_image, load_file(model / "soft_image.safetensors")["soft_image"])
    assert vlm.soft_image.std() == pytest.approx(32**-0.5, rel=0.2)
    assert vlm.vision_fingerprint == loaded(idefics3).vision_fingerprint
    with pytest.raises(ValueError, match="dual_attention_that_needs_visgain"):
        AutoModelForImageTextToText.from_pretrained(model)

    data = official("pope", tmp_path / "pope")

    def ask(model, **options):
        return visgain.eval(model, "pope", data, out=tmp_path / "out", max_new_tokens=3, **options)

    guided = [ask(model, decoding="lacing", settings={"generate.lacing.guidance": each}) for each in (2, 2, 3)]
    assert [result["generated"] for result in (*guided, ask(model))] == [8, 0, 8, 8]
    assert guided[0]["decoding"]["settings"] == {"guidance": 2}
    with pytest.raises(VisgainError, match="needs a soft image"):
        ask(idefics3, decoding="lacing")
    (shutil.copytree(model, tmp_path / "copy") / "soft_image.safetensors").unlink()
    with pytest.raises(VisgainError, match="missing or damaged"):
        ask(tmp_path / "copy")


def test_a_model_on_the_plain_path_is_refused_and_not_decoded_plainly(tiny_model):
    with pytest.raises(VisgainError, match="decoding by vcd needs the fast path"):
        decode(loaded(tiny_model("vipllava")), "vcd")
