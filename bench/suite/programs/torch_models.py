"""PyTorch programs whose language models start on the host."""

import gc
from pathlib import Path

import torch
from torch import Tensor, nn

from suite.programs.base import Program
from suite.programs.torch import language_model
from suite.programs.torch_tensors import checksums

_VOCABULARY, _TOKENS = 49152, 128


def _host_model() -> nn.Module:
    """Return 2.4 GB of bfloat16 weights, without biases as in today's language models."""
    with torch.device("meta"):
        model = language_model(20, 2048, _VOCABULARY)
    for module in model.modules():
        if hasattr(module, "bias"):
            module.bias = None
    # Slices of one repeated block, since a billion random numbers take seconds.
    torch.manual_seed(0)
    block = (0.02 * torch.randn(1_000_003)).bfloat16()
    values = block.repeat(max(weight.numel() for weight in model.parameters()) // len(block) + 2)
    weights = {}
    for place, (name, weight) in enumerate(model.named_parameters()):
        mean = 1 if weight.ndim == 1 else 0  # a norm's scale
        weights[name] = values[place:][: weight.numel()].view(weight.shape) + mean
    model.load_state_dict(weights, assign=True)
    return model.requires_grad_(False)


def _prompt(index: int) -> Tensor:
    return (torch.arange(_TOKENS, device="cuda")[None] * 331 + index) % _VOCABULARY


class RoundTrip(Program):
    """Move a model to the GPU, run it once, and move it back."""

    def __init__(self) -> None:
        self.model = _host_model()

    def reset(self) -> None:
        for weight in self.model.parameters():
            weight.neg_()  # so that the last round's bytes are wrong

    def step(self, index: int) -> None:
        self.model.to("cuda")
        self.logits = self.model(_prompt(index))
        self.model.to("cpu")

    def results(self) -> list[int]:
        return checksums([self.logits]) + checksums(self.model.parameters())


class Offload(Program):
    """A forward pass under accelerate, which fetches each weight as it is needed."""

    def __init__(self) -> None:
        from accelerate import cpu_offload

        self.model = cpu_offload(_host_model(), torch.device("cuda", 0))

    def step(self, index: int) -> None:
        self.logits = self.model(_prompt(index))

    def results(self) -> list[int]:
        return checksums([self.logits])


class Pretrained(Program):
    """Load a checkpoint onto the GPU with transformers."""

    def __init__(self, folder: Path) -> None:
        from transformers import LlamaForCausalLM, logging

        logging.disable_progress_bar()
        self.load, self.folder, self.weights = LlamaForCausalLM.from_pretrained, folder, []

    def reset(self) -> None:
        while self.weights:
            self.weights.pop().detach().zero_()  # the next round gets the same memory
        gc.collect()  # in case a cycle holds the last model

    def step(self, index: int) -> None:
        self.weights = list(self.load(self.folder, device_map="cuda").parameters())

    def results(self) -> list[int]:
        return checksums(self.weights)
