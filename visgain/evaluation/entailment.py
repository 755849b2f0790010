"""The offline judge: a small inference model says whether an answer contradicts the reference."""

from visgain.errors import VisgainError
from visgain.hub import hub_fault
from visgain.loops import progress

MODEL = "cross-encoder/nli-deberta-v3-base"
REVISION = "6c749ce3425cd33b46d187e45b92bbf96ee12ec7"
BATCH = 8


def contradicts(pairs: list[tuple[str, str]]) -> list[bool]:
    """For each premise and hypothesis, whether contradiction is likelier than entailment. It reads 512 tokens."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, revision=REVISION)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(
            MODEL, revision=REVISION, dtype=torch.float32
        )
    except OSError as error:
        raise VisgainError(f"can't load the offline judge, {MODEL}: {hub_fault(error)}") from None
    labels = model.config.label2id
    order = sorted(range(len(pairs)), key=lambda index: len("".join(pairs[index])))  # for little padding
    verdicts: dict[int, bool] = {}
    for start in progress(range(0, len(pairs), BATCH), "judge", "batches"):
        batch = order[start : start + BATCH]
        premises, hypotheses = ([pairs[index][side] for index in batch] for side in (0, 1))
        with torch.inference_mode():
            inputs = tokenizer(premises, hypotheses, padding=True, truncation=True, max_length=512, return_tensors="pt")
            logits = model(**inputs).logits
        verdicts.update(
            zip(batch, (logits[:, labels["contradiction"]] > logits[:, labels["entailment"]]).tolist(), strict=True)
        )
    return [verdicts[index] for index in range(len(pairs))]
