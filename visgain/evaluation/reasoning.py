"""Remove a model's reasoning from a reply, so that a parser reads the answer alone."""

import re

TAGS = {f"<{name}>": f"</{name}>" for name in ("think", "thinking", "reasoning", "analysis")} | {
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
}
ANSWER = re.compile(r"\s*<answer>(.*)</answer>\s*", re.DOTALL)


def strip_reasoning(reply: str) -> str:
    """The opening tag may have been in the prompt, and the closing tag past the token limit."""
    text = reply
    for opening, closing in TAGS.items():
        first, *rest = text.split(opening)
        text = first.rpartition(closing)[2] + "".join(part.partition(closing)[2] for part in rest)
    if tagged := ANSWER.fullmatch(text):
        text = tagged[1]
    return reply if text == reply else text.strip()
