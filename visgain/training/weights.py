"""Which weights are tuned, and how they are held: whole, or shared out among the ranks."""

from typing import Any

import torch
from torch import Tensor, nn

from visgain.models.vlm import Vlm
from visgain.settings import TrainSettings


def unfreeze(vlm: Vlm, settings: TrainSettings) -> Any:
    """Returns the LoRA wrapper, if there is one. It changes the model in place, and is needed only to merge."""
    adapted, frozen = None, vlm.frozen_weights()
    head = vlm.model.get_output_embeddings()
    if settings.method != "full":
        frozen |= {*vlm.language_model.parameters(), *head.parameters()}
    if settings.method == "lora":
        from peft import LoraConfig, get_peft_model  # slow to import

        layers = {layer for layer in vlm.language_model.modules() if isinstance(layer, nn.Linear)}
        layers -= {*vlm.tower.modules(), head}
        targets = [name for name, layer in vlm.model.named_modules() if layer in layers]
        config = LoraConfig(r=settings.lora_rank, lora_alpha=2 * settings.lora_rank, target_modules=targets)
        adapted = get_peft_model(vlm.model, config)
    for weight in set(vlm.model.parameters()) - frozen:
        weight.requires_grad_(True)
    vlm.gradient_checkpointing = settings.gradient_checkpointing
    if settings.gradient_checkpointing and vlm.family is None:
        vlm.language_model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    return adapted


def tuned(module: nn.Module) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in module.named_parameters() if weight.requires_grad}


def widen(module: nn.Module) -> None:
    """Most updates are too small to change a bfloat16 weight."""
    for weight in tuned(module).values():
        if weight.dtype != torch.float32:
            weight.data = weight.data.float()


def shard(root: nn.Module, vlm: Vlm, ranks: int) -> None:
    """FSDP, with a unit for each layer.

    Accelerate's own wrapping makes a unit of the output head, which each rank here calls a different number of times.
    """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    vlm.need_fast_path("train.parallel: fsdp, unlike ddp,")
    # With frozen embeddings, a rank with no image would end its backward pass early, and reduce in another order.
    vlm.model.get_input_embeddings().register_forward_hook(lambda module, inputs, output: output.requires_grad_())
    policy = MixedPrecisionPolicy(vlm.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    options: dict[str, Any] = {"mesh": init_device_mesh(vlm.device.type, (ranks,)), "mp_policy": policy}
    for layer in vlm.language_model.layers:
        widen(layer)  # one at a time, since the whole model may not fit in float32
        fully_shard(layer, **options)
    widen(root)
    fully_shard(root, ignored_params=vlm.frozen_weights(), **options)  # the tower runs outside the forward pass


def whole(tensor: Tensor) -> Tensor:
    """Of one that may be shared out. Every rank must then ask for it."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
