"""The rivals' formulas, a head and a row at a time, in stock transformers with no cache and none of visgain's code."""

import math

import torch
from transformers import AttentionInterface

from tests.plain import Plain


def usual(layer, row, scores, is_image):
    return scores[: row + 1].softmax(0).tolist() + [0.0] * (len(scores) - row - 1)


def dual(layer, row, scores, is_image):
    weights = torch.zeros_like(scores)
    for keys in (is_image, ~is_image & (torch.arange(len(scores)) <= row)):
        weights[keys] = scores[keys].softmax(0)
    return weights


class WrittenOut(Plain):
    """`rule` gives one row's attention weights from its scores. `soft_image` takes the place of any image's."""

    def __init__(self, *arguments, rule=usual, **options):
        super().__init__(*arguments, **options)
        self.rule, self.soft_image, self.entering = rule, None, {}
        AttentionInterface.register(name := f"written_out_{id(self)}", self.attention)
        self.model.get_decoder().set_attn_implementation(name)
        self.model.register_forward_pre_hook(self.note_images, with_kwargs=True)
        inner = self.model.model
        projector = getattr(inner, "connector", None) or inner.multi_modal_projector
        projector.register_forward_hook(
            lambda *seen: None if self.soft_image is None else self.soft_image.expand_as(seen[2])
        )
        for number, layer in enumerate(self.model.get_decoder().layers):
            layer.register_forward_pre_hook(
                lambda _, inputs, number=number: self.entering.update({number: inputs[0][0]})
            )

    def note_images(self, model, _, inputs):
        self.is_image = inputs["input_ids"][0] == model.config.image_token_id

    def attention(self, module, query, key, value, mask, scaling, **_):
        outputs = []
        for head, queries in enumerate(query[0]):
            keys, values = (each[0, head // module.num_key_value_groups] for each in (key, value))
            rows = [self.rule(module.layer_idx, *row, self.is_image) for row in enumerate(queries @ keys.T * scaling)]
            outputs.append(torch.stack(list(map(torch.as_tensor, rows))) @ values)
        return torch.stack(outputs, 1)[None], None

    def prompt(self, question, image):
        turn = {"role": "user", "text": f"<image>{question}" if image else question}
        inputs = self.inputs([turn], [image], generation_prompt=True)
        return inputs.input_ids[0].tolist(), inputs.get("pixel_values")

    @torch.no_grad()
    def logits(self, ids, pixels, rule=None):
        self.rule = rule or self.rule
        return self.model(input_ids=torch.tensor([ids]), pixel_values=pixels, use_cache=False).logits[0, -1]


def plausible(scores, own, beta):
    return torch.where(own >= own.max() + math.log(beta), scores, -math.inf)


def pai_rule(alpha, layers, prompt_length, base=usual):
    """Each row from the prompt's last on was once the newest."""

    def rule(layer, row, scores, is_image):
        boosted = layer in layers and row >= prompt_length - 1
        return base(layer, row, scores + boosted * alpha * is_image * scores.abs(), is_image)

    return rule


def var_rule(model, moved, dimensions, threshold, layers, prompt_length, changed):
    def is_sink(states):
        return max(abs(states[each]) for each in dimensions) / math.sqrt(states.square().mean() + 1e-6) > threshold

    found = {}

    def rule(layer, row, scores, is_image):
        weights, image = usual(layer, row, scores, is_image), is_image.nonzero()[:, 0].tolist()
        if layer not in layers or not image or row <= image[-1]:
            return weights
        if layer not in found:
            found[layer] = [key for key in range(prompt_length) if is_sink(model.entering[layer][key])]
        sinks, useful = found[layer], [key for key in image if key not in found[layer]]
        on_image, on_sinks, on_useful = (sum(weights[key] for key in keys) for keys in (image, sinks, useful))
        changed.append(on_image >= 0.2 and on_useful / on_image >= 0.5)
        for key in sinks * changed[-1]:
            weights[key] *= 1 - moved
        for key in useful * changed[-1]:
            weights[key] += moved * on_sinks * weights[key] / on_useful
        return weights

    return rule
