"""The record rules that exist for comparison: VisNec, and the loss with the image."""

import pytest
import transformers

import visgain
from tests.scored_runs import Answer, read_masks, write_run
from visgain import VisgainError

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "count", "colour", "read", "it", "now"]


@pytest.fixture
def encoder(tmp_path):
    transformers.set_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(WORDS), **sizes)).save_pretrained(tmp_path / "bert")
    transformers.BertTokenizer({word: index for index, word in enumerate(WORDS)}).save_pretrained(tmp_path / "bert")
    return str(tmp_path / "bert")


@pytest.mark.parametrize("max_fitted_records", [30, 100])
def test_visnec_keeps_the_top_share_of_each_cluster(tmp_path, encoder, monkeypatch, max_fitted_records):
    monkeypatch.setattr("visgain.selection.clusters.MAX_FITTED_RECORDS", max_fitted_records)
    # All gains about counting lie below the others. An unknown word leaves a question's embedding almost unchanged.
    topics = ["count", "colour", "read"]
    questions = [f"<image>{f'{topic} ' * 30}x{index}" for topic in topics for index in range(20)]
    records = [[Answer("A", index, question=question)] for index, question in enumerate(questions)]
    run, _ = write_run(tmp_path / "run", [*records, []])
    rules = {"arms.vig.records": "visnec", "arms.vig.question_encoder": encoder}
    visgain.select(run.root, keep=0.25, settings=rules)
    expected = {2 * (20 * topic + index): [True, True] for topic in range(3) for index in range(15, 20)}
    assert read_masks(run) == expected | {120: None}


def test_the_loss_rule_keeps_the_lowest_losses_and_needs_them_stored(tmp_path):
    records = [[Answer("A dog.", 1, [loss, loss, 9 - 3 * loss])] for loss in (2, 0.5, 3, 1)]
    run, _ = write_run(tmp_path, records)
    visgain.select(tmp_path, keep=0.5, settings={"arms.vig.records": "loss"})
    assert set(read_masks(run)) == {2, 6}
    write_run(tmp_path, records, has_losses=False)
    with pytest.raises(VisgainError, match="stored no losses: score again"):
        visgain.select(tmp_path, settings={"arms.vig.records": "loss"})
