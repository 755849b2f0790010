"""Why a record is dropped or a sentence masked: the stored names, and their meaning."""

REASONS = {
    "wrong_image": "the image most likely does not match the text",
    "unsupported": "the image does not support it",
    "contradicted": "the image favours the opposite answer",
    "habitual_yes": "the image adds little to this yes, and the scorer stays unsure of it",
    "rank": "it ranks outside the share that is kept",
    "random": "drawn at random",
}
