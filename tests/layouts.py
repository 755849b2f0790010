"""One record in every supported layout."""

import base64
import json

from tests.samples import record

LLAVA = record(["a.png", "b.png"], "Is <image> like <image>?", "No.", "Why?", "Colour.", system="Be brief.")


def messages(first, roles=("system", "user", "assistant"), wrap=lambda text: text):
    texts = ["Be brief.", first, "No.", "Why?", "Colour."]
    return [
        {"role": role, "content": text if text is first else wrap(text)}
        for role, text in zip([*roles, *roles[1:]], texts, strict=True)
    ]


def parts(image):
    text = [{"type": "text", "text": piece} for piece in ("Is ", " like ", "?")]
    content = [text[0], image("a.png"), text[1], image("b.png"), text[2]]
    return messages(content, wrap=lambda piece: [{"type": "text", "text": piece}])


def layouts(images):
    def url(name):
        return "data:image/png;base64," + base64.b64encode((images / name).read_bytes()).decode()

    listed, question = {"images": ["a.png", "b.png"]}, "Is <image> like <image>?"
    turns = LLAVA["conversations"]
    marked = [{"type": "image", "image": name} for name in listed["images"]] + [{"type": "text", "text": question}]
    return {
        "ShareGPT": {"conversations": [{"from": "system", "value": "Be brief."}, *turns], **listed},
        "system_prompt": {"conversations": turns, "system_prompt": "Be brief.", **listed},
        "messages": {"messages": messages(question), **listed},
        "other roles": {"messages": messages(question, ("Developer", " USER", "model")), **listed},
        "TRL": {"messages": parts(lambda _: {"type": "image", "text": None}), **listed},
        "Qwen": {"messages": parts(lambda name: {"type": "image", "image": f"file://{images / name}"})},
        "OpenAI": {"messages": parts(lambda name: {"type": "image_url", "image_url": {"url": url(name)}})},
        "Responses": {"messages": parts(lambda name: {"type": "input_image", "image_url": url(name).rstrip("=")})},
        "parts and markers": {"messages": messages(marked)},
        "as text": LLAVA | {"conversations": json.dumps(turns), "messages": None},
        "by column": LLAVA | {"conversations": {key: [turn[key] for turn in turns] for key in ("from", "value")}},
        "Cauldron": {
            "texts": [{"user": question, "assistant": "No."}, {"user": "Why?", "assistant": "Colour."}],
            "system": "Be brief.",
            **listed,
        },
    }
