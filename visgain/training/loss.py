"""The masked loss, as a module that DDP and FSDP can wrap."""

from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor

from visgain.models.chat import Tokens
from visgain.models.forward import Row, token_losses
from visgain.models.vlm import Vlm


class MaskedLoss(torch.nn.Module):
    def __init__(self, vlm: Vlm) -> None:
        super().__init__()
        self.vlm = vlm
        self.model = vlm.model

    def forward(self, rows: list[Row], touched: Collection[str] = ()) -> Tensor:
        """The sum over active tokens. The `touched` weights get a gradient, of zero if the rows give them none."""
        loss = torch.zeros((), device=self.vlm.device)
        if rows:
            loss = compute_autocast_losses(self.vlm, rows).sum()
        return loss + 0 * sum(self.model.get_parameter(name).flatten()[0] for name in touched)


def compute_autocast_losses(vlm: Vlm, rows: list[Row]) -> Tensor:
    with torch.autocast(vlm.device.type, torch.bfloat16, enabled=vlm.dtype == torch.bfloat16):
        return token_losses(vlm, rows)


def probe_gradient(projector_names: list[str], vlm: Vlm, rows: list[Row]) -> tuple[Tensor, Tensor]:
    """Return the losses and the projector's gradient, which passes through every layer's backward graph."""
    losses = compute_autocast_losses(vlm, rows)
    weights = [vlm.model.get_parameter(name) for name in projector_names]
    gradients = torch.autograd.grad(losses.sum(), weights, materialize_grads=True)
    return losses.detach(), torch.cat([gradient.flatten() for gradient in gradients])


def filler(vlm: Vlm) -> Row:
    """The shortest row, for a rank that has no record and must still go through every layer."""
    ids, places = np.full(2, vlm.chat.stop_token_id), np.array([1])
    return Row(Tokens("", 0, ids, *[places] * 5), [], places)
