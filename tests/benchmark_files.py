"""A few made-up questions for each benchmark, in the layout of its official download and of its hub data set."""

import base64
import csv

from tests.samples import parquet, png, write_json, write_lines

RUBRICS = {
    "eval_gpt4.py": "import openai\ntemplate = '''Rate. {} / {} / {} / {}'''\nraise SystemExit('never run')",
    "mm-vet_evaluator.py": 'prompt = """Mark it."""',
    "multiple_choice.py": "def first():\n    tmpl = ('Match {}? ' '{}Answer: {}')\ntmpl = 'a later one'",
    "rule.json": '{"llava_bench_conv": {"role": "Bot", "prompt": "Two marks."}}',
    "synonyms.txt": "person, man\ndog, puppy\nbus\nhot dog\ntoilet\nchair, seat\ntrain\n",
    "eval_utils.py": "class Scorer:\n    def __init__(self):\n        self.contractions = {'dont': \"don't\"}",
}
OPTIONS = {1: ["cat", "dog", "bus", "None of these"], 2: ["red", "blue"]}


def cell(seed):
    return {"bytes": png(seed), "path": None}


def write_tsv(path, table, **options):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(
            file, list(dict.fromkeys(key for row in table for key in row)), delimiter="\t", **options
        )
        writer.writeheader()
        writer.writerows(table)
    return path


def mmbench_rows():
    """The first option is right. "None of these" stays in its place, so the first question has three rows."""
    table = []
    for index, options in OPTIONS.items():
        moving, fixed = options[:3], options[3:]
        for turn in range(len(moving)):
            turned = moving[turn:] + moving[:turn] + fixed
            row = {
                "index": index + turn * 10**6,
                "question": f"Which is {index}?",
                "hint": 'Look,\n"closely".' * (index == 2),
            }
            letters = dict(zip("ABCD", [*turned, "", ""], strict=False))
            kinds = {"answer": "ABCD"[turned.index(options[0])], "category": f"kind {index}", "l2-category": "both"}
            table.append(
                row | letters | kinds | {"image": str(index) if turn else base64.b64encode(png(index)).decode()}
            )
    return table


def coco(folder, objects, captions, split="val2014", first=1):
    images = [{"id": id, "file_name": f"{id}.png"} for id in range(first, first + len(objects))]
    classes = ["person", "dog", "bus", "hot dog", "toilet", "chair", "train"]
    boxes = [{"image_id": id, "category_id": classes.index(n)} for id, each in enumerate(objects, first) for n in each]
    categories = [{"id": id, "name": name} for id, name in enumerate(classes)]
    (folder / "annotations").mkdir(parents=True, exist_ok=True)
    write_json(
        folder / "annotations" / f"instances_{split}.json",
        {"images": images, "categories": categories, "annotations": boxes},
    )
    if captions:
        notes = [{"image_id": id, "caption": caption} for id, caption in enumerate(captions, first)]
        write_json(folder / "annotations" / f"captions_{split}.json", {"images": images, "annotations": notes})
    return folder


def official(name, folder):
    """The folder, with the images one level down."""
    (folder / "images").mkdir(parents=True)
    for seed in (1, 2):
        (folder / "images" / f"{seed}.png").write_bytes(png(seed))
    if name == "pope":
        for split, table in POPE.items():
            write_lines(folder / f"coco_pope_{split}.json", table)
    if name == "chair":
        coco(folder, [["dog"], ["bus"]], ["A man and his dog.", "A road."])
    if name == "mmhal":
        write_json(folder / "response_template.json", MMHAL)
    if name == "mmbench":
        write_tsv(folder / "MMBench_DEV_EN.tsv", mmbench_rows())
    if name == "llava-wild":
        write_lines(
            folder / "questions.jsonl",
            [{"question_id": n, "text": f"Why {n}?", "category": "conv", "image": f"{n}.png"} for n in (1, 2)],
        )
        write_lines(folder / "context.jsonl", [{"image": f"{n}.png", "caption": f"Picture {n}."} for n in (1, 2)])
        write_lines(folder / "answers_gpt4.jsonl", [{"question_id": n, "text": f"Because {n}."} for n in (2, 1)])
    if name == "mmvet":
        write_json(
            folder / "mm-vet.json", {f"v1_{n}": row | {"imagename": f"{n}.png"} for n, row in enumerate(MMVET, 1)}
        )
    if name == "docvqa":
        write_json(
            folder / "val_v1.0_withQT.json",
            {"data": [row | {"image": f"documents/{n}.png"} for n, row in enumerate(DOCVQA, 1)]},
        )
    if name == "cvbench":
        for kind, table in (("2d", CVBENCH[:3]), ("3d", CVBENCH[3:])):
            write_lines(
                folder / f"test_{kind}.jsonl", [row | {"filename": f"images/{row['idx'] % 2 + 1}.png"} for row in table]
            )
    if name == "blind-faith":
        for seed in (1, 2):
            (folder / "images" / f"COCO_val2014_{seed:012d}.jpg").write_bytes(png(seed))
        write_lines(folder / "contradict_stat.jsonl", FAITH)
    return folder


def on_the_hub(name):
    """The files of the data set, where it has another layout than the download."""
    if name == "pope":
        table = [
            {
                "question_id": str(r["question_id"]),
                "question": r["text"],
                "answer": r["label"],
                "category": split,
                "image": cell(int(r["image"][0])),
            }
            for split, each in POPE.items()
            for r in each
        ]
        return {
            "data/test-00000-of-00002.parquet": parquet(table[:5]),
            "data/test-00001-of-00002.parquet": parquet(table[5:]),
            "Full/random-00000.parquet": parquet(table),
        }
    if name == "chair":
        table = [
            {"question_id": n, "gt_object": names, "image": cell(n)}
            for n, names in ((1, ["dog", "person"]), (2, ["bus"]))
        ]
        return {"data/test-00000-of-00001.parquet": parquet(table)}
    if name == "mmbench":
        table = [
            {key.replace("l2", "L2"): value or "nan" for key, value in row.items()} | {"image": cell(row["index"] % 10)}
            for row in mmbench_rows()
        ]
        return {"en/dev-00000-of-00001.parquet": parquet(table), "en/test-00000-of-00001.parquet": b"other"}
    if name == "llava-wild":
        table = [
            {
                "question_id": n,
                "question": f"Why {n}?",
                "category": "conv",
                "image": cell(n),
                "caption": f"Picture {n}.",
                "gpt_answer": f"Because {n}.",
            }
            for n in (1, 2)
        ]
        return {"data/train-00000-of-00001.parquet": parquet(table)}
    if name == "mmvet":
        table = [
            row | {"question_id": f"v1_{n}", "image": cell(n), "capability": ",".join(row["capability"])}
            for n, row in enumerate(MMVET, 1)
        ]
        return {"data/test-00000-of-00001.parquet": parquet(table)}
    if name == "docvqa":
        table = [row | {"questionId": str(row["questionId"]), "image": cell(n)} for n, row in enumerate(DOCVQA, 1)]
        return {"DocVQA/validation-00000-of-00001.parquet": parquet(table)}
    if name == "cvbench":
        table = [row | {"image": cell(row["idx"] % 2 + 1)} for row in CVBENCH]
        return {"test_2d.parquet": parquet(table[:3]), "test_3d.parquet": parquet(table[3:])}
    if name == "blind-faith":
        table = [
            {
                "question_id": str(r["question_id"]),
                "question": r["question"],
                "added_text": r["response"][0],
                "answers": str(r["original_ans"]),
                "text_type": kind,
                "image": cell(r["question_id"] // 1000),
            }
            for kind in ("match", "corrupted")
            for r in FAITH
        ]
        return {"data/VQAv2-00000-of-00001.parquet": parquet(table)}
    return None


POPE = {
    split: [
        {"question_id": id, "image": f"{image}.png", "text": f"Is there a {thing} in the image?", "label": label}
        for id, (image, thing, label) in enumerate(
            [(1, "dog", "yes"), (1, absent, "no"), (2, "bus", "yes"), (2, absent, "no")], 1
        )
    ]
    for split, absent in (("adversarial", "cat"), ("random", "kite"), ("popular", "person"))
}
MMHAL = [
    {
        "question_type": kind,
        "image_id": f"id{n}",
        "image_src": f"https://photos.invalid/a/{n}.png",
        "image_content": ["Dog", "Bus"],
        "question": f"What colour is dog {n}?",
        "gt_answer": "The dog is black.",
        "model_answer": "",
    }
    for n, kind in ((1, "attribute"), (2, "other"))
]
MMVET = [
    {"question": "What is x?", "answer": "1<AND>2", "capability": ["ocr", "math"]},
    {"question": "What is it?", "answer": "a<OR>b", "capability": ["ocr"]},
]
DOCVQA = [
    {"questionId": 11, "question": "Who signed?", "answers": ["Paul", "P. Smith"], "question_types": ["form"]},
    {"questionId": 12, "question": "What is the total?", "answers": ["$94"], "question_types": ["form", "table"]},
]
CVBENCH = [
    {
        "idx": idx,
        "question": "How many?",
        "prompt": "How many?\n(A) 1\n(B) 2",
        "choices": ["1", "2"],
        "answer": "(B)",
        "source": source,
        "task": task,
    }
    for idx, (source, task) in enumerate(
        [("ADE20K", "Count"), ("COCO", "Count"), ("COCO", "Count"), ("Omni3D", "Depth")]
    )
]
FAITH = [
    {"question_id": id, "question": f"What is {id}?", "response": ["It is a cat."], "original_ans": [answer]}
    for id, answer in ((1000, "2"), (1001, "no"), (2000, "dog"))
]


def pope_file(folder, count):
    """Distinct questions, five about each image."""
    for number in range(count // 5 + 1):
        (folder / f"photo{number}.png").write_bytes(png(number))
    questions = [
        {"question_id": n, "image": f"photo{n // 5}.png", "text": f"Is there a {n} in the image?", "label": "yes"}
        for n in range(count)
    ]
    return write_lines(folder / "coco_pope_random.json", questions)
