"""What a trainer must find in an export, worked out from the run's own tables."""

from tests.parity import plain_for
from tests.samples import rows
from visgain.data.shards import Shards


def expected_examples(run, model):
    """For each kept record, the places and ids of the tokens with loss."""
    plain, images, records, examples = plain_for(model), Shards(run.images), rows(run.records), []
    for mask in rows(run.mask("vig")):
        turns, shown = records[mask["position"]]["turns"], list(map(images.image, records[mask["position"]]["images"]))
        ids, places = plain.inputs(turns, shown).input_ids[0].tolist(), plain.answer_places(turns, shown)
        active = mask["active"] or [True] * len(places)
        examples.append({place: ids[place] for place, flag in zip(places, active, strict=True) if flag})
    return examples


def labelled(labels):
    return {place: label for place, label in enumerate(labels) if label != -100}
