"""Runs in a trainer's own environment: two steps on an export, with the labels that reach the model written down."""

import json
import sys
from pathlib import Path

import transformers

name, model, export, family, steps_of, result = sys.argv[1:]
seen = {"labels": [], "losses": []}
options = {
    "output_dir": "trained",
    "per_device_train_batch_size": 1,
    "gradient_accumulation_steps": int(steps_of),
    "max_steps": 2,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "use_cpu": True,
    "bf16": False,
}
training_step, log = transformers.Trainer.training_step, transformers.Trainer.log


def watched_step(trainer, network, inputs, *more, **named):
    seen["labels"] += inputs["labels"].tolist()
    return training_step(trainer, network, inputs, *more, **named)


def watched_log(trainer, logs, *more, **named):
    seen["losses"] += [logs["loss"]] if "loss" in logs else []
    return log(trainer, logs, *more, **named)


def trl():
    from datasets import load_dataset
    from trl import SFTConfig, SFTTrainer

    sys.path.insert(0, export)
    from collator import Collator, step_loss

    processor = transformers.AutoProcessor.from_pretrained(f"{export}/processor")
    SFTTrainer(
        model,
        SFTConfig(**options, remove_unused_columns=False, max_length=None),
        data_collator=Collator(processor),
        train_dataset=load_dataset(export, split="train"),
        processing_class=processor,
        compute_loss_func=step_loss,
    ).train()


def swift():
    from swift import SftArguments, sft_main

    kind = {"llava": "llava1_5_hf"}.get(family, family)  # it knows published models by their names
    own = {"model_type": kind, "template": kind, "tuner_type": "full", "torch_dtype": "float32", "fp16": False}
    sft_main(SftArguments(model=model, dataset=[f"{export}/train.jsonl"], dataloader_num_workers=0, **own, **options))


def llamafactory():
    import yaml
    from llamafactory.train.tuner import run_exp

    template = {"qwen2_5_vl": "qwen2_vl"}.get(family, family)
    own = {"model_name_or_path": model, "template": template, "stage": "sft", "finetuning_type": "full"}
    run_exp({**yaml.safe_load(Path(export, "data.yaml").read_text()), **own, "do_train": True, **options})


transformers.Trainer.training_step, transformers.Trainer.log = watched_step, watched_log
globals()[name]()
Path(result).write_text(json.dumps(seen))
