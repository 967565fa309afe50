"""ResNet-50 inference, written out here so that it needs no torchvision."""

import torch
from torch import Tensor, nn

from suite.programs.base import Program
from suite.programs.torch_tensors import checksums

_BATCHES, _IMAGES = 4, 256
_FORMAT = {"dtype": torch.bfloat16, "memory_format": torch.channels_last}


def _convolution(before: int, after: int, size: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(before, after, size, stride, size // 2, bias=False)
    nn.init.kaiming_normal_(convolution.weight, mode="fan_out")  # the default lets inputs fade
    return nn.Sequential(convolution, nn.BatchNorm2d(after))


class _Bottleneck(nn.Module):
    def __init__(self, before: int, width: int, stride: int) -> None:
        super().__init__()
        after = 4 * width
        self.body = nn.Sequential(
            _convolution(before, width, 1),
            nn.ReLU(inplace=True),
            _convolution(width, width, 3, stride),
            nn.ReLU(inplace=True),
            _convolution(width, after, 1),
        )
        self.shortcut = nn.Identity() if before == after else _convolution(before, after, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x).add_(self.shortcut(x)).relu_()


def _resnet50() -> nn.Module:
    layers, before = [_convolution(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)], 64
    for blocks, width, stride in ((3, 64, 1), (4, 128, 2), (6, 256, 2), (3, 512, 2)):
        for block in range(blocks):
            layers.append(_Bottleneck(before, width, 1 if block else stride))
            before = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(before, 1000))


class Inference(Program):
    """Classify four batches of 256 float32 images that are in RAM, in bfloat16."""

    def __init__(self) -> None:
        torch.manual_seed(0)
        with torch.device("cuda"):
            self.model = _resnet50().to(**_FORMAT).eval().requires_grad_(False)
        image = torch.randn(3, 224, 224)
        self.batches = [image * torch.rand(_IMAGES, 3, 1, 1) for _ in range(_BATCHES)]

    def step(self, index: int) -> None:
        self.logits = [self.model(batch.cuda().to(**_FORMAT)).cpu() for batch in self.batches]

    def results(self) -> list[int]:
        return checksums(self.logits)
