"""PyTorch programs."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from suite.model import MIB
from suite.programs.base import Call, Program

_HEAD_WIDTH = 64


class Empty(Call):
    """Make and drop a tensor."""

    def __init__(self) -> None:
        names = {"empty": torch.empty, "uint8": torch.uint8, "gpu": torch.device("cuda", 0)}
        super().__init__("empty(n, dtype=uint8, device=gpu)", 1024, n=MIB, **names)


class _Training(Program):
    """A step of SGD with momentum for each batch, in mixed precision.

    Attention's gradients and cuDNN's choice of algorithm vary from run to run. Each round starts
    from the same weights, so that those differences cannot grow.
    """

    tolerance = 0.02

    def __init__(self) -> None:
        torch.cuda.manual_seed(0)
        with torch.device("cuda"):
            self.model, self.batches = self.build()
        self.weights = list(self.model.parameters())
        self.initial = [weight.detach().clone() for weight in self.weights]
        self.momenta = [torch.zeros_like(weight) for weight in self.weights]
        self.start()

    def build(self) -> tuple[nn.Module, list[tuple[Tensor, Tensor]]]:
        """Return the model, and its inputs with their labels."""
        raise NotImplementedError

    def start(self) -> None:
        """Have the libraries load their kernels."""
        self.step(0)

    def train(self, inputs: Tensor, labels: Tensor) -> Tensor:
        """Take one step and return the loss."""
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            loss = functional.cross_entropy(self.model(inputs).flatten(0, -2), labels.flatten())
        gradients = torch.autograd.grad(loss, self.weights)
        # What torch.optim.SGD does, without the seconds that it spends importing the compiler.
        with torch.no_grad():
            torch._foreach_mul_(self.momenta, 0.9)
            torch._foreach_add_(self.momenta, gradients)
            torch._foreach_add_(self.weights, self.momenta, alpha=-0.01)
        return loss.detach()

    def reset(self) -> None:
        with torch.no_grad():
            torch._foreach_copy_(self.weights, self.initial)
            torch._foreach_zero_(self.momenta)

    def step(self, index: int) -> None:
        self.losses = [self.train(*batch) for batch in self.batches]

    def results(self) -> list[float]:
        momentum = torch.stack(torch._foreach_norm(self.momenta)).square().sum().sqrt()
        return torch.stack([*self.losses, momentum]).tolist()

    def reserved(self) -> int:
        return torch.cuda.max_memory_reserved()


def _feed_forward(width: int) -> list[nn.Module]:
    hidden = 4 * width
    return [nn.LayerNorm(width), nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width)]


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(*_feed_forward(width))

    def forward(self, x: Tensor) -> Tensor:
        heads = self.project(x).unflatten(-1, (3, -1, _HEAD_WIDTH))
        q, k, v = heads.permute(2, 0, 3, 1, 4).unbind()
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


def language_model(layers: int, width: int, vocabulary: int) -> nn.Module:
    """Return a causal transformer from tokens to logits."""
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would compile a kernel for each length
    return nn.Sequential(
        nn.Embedding(vocabulary, width),
        *(_Block(width) for _ in range(layers)),
        nn.LayerNorm(width),
        nn.Linear(width, vocabulary),
    )


class Transformer(_Training):
    """Four layers, on batches of 24 sequences whose length varies."""

    layers, width, vocabulary, sequences = 4, 768, 8192, 24
    lengths: tuple[int, ...] = (896, 333, 640, 471)

    def build(self) -> tuple[nn.Module, list[tuple[Tensor, Tensor]]]:
        model = language_model(self.layers, self.width, self.vocabulary)
        texts = [torch.randint(self.vocabulary, (self.sequences, n + 1)) for n in self.lengths]
        return model, [(text[:, :-1], text[:, 1:]) for text in texts]


class LargeTransformer(Transformer):
    """A billion parameters, with four float32 tensors for each, as under Adam."""

    layers, width, vocabulary, sequences = 16, 2048, 49152, 8
    lengths = (742, 1105, 389, 1290, 918, 1461, 563, 1187, 1536, 301, 1372, 846)

    def start(self) -> None:
        """Do nothing, since no round is timed."""


class ConvNet(_Training):
    """Six convolutions, on batches of 256 images of 128 by 128."""

    def build(self) -> tuple[nn.Module, list[tuple[Tensor, Tensor]]]:
        layers: list[nn.Module] = []
        shapes = [(3, 64, 2), *[(64, 64, 1)] * 2, (64, 128, 2), *[(128, 128, 1)] * 2]
        for before, after, stride in shapes:
            convolution = nn.Conv2d(before, after, 3, stride, padding=1, bias=False)
            layers += [convolution, nn.BatchNorm2d(after), nn.ReLU()]
        model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 100))
        images = [torch.randn(256, 128, 128, 3).permute(0, 3, 1, 2) for _ in range(2)]
        batches = [(batch, torch.randint(100, (256,))) for batch in images]
        return model.to(memory_format=torch.channels_last), batches

    def start(self) -> None:
        # A smaller batch, which leaves cuDNN's trials to the first round, when the GPU is ours.
        self.train(*(tensor[:8] for tensor in self.batches[0]))
        torch.backends.cudnn.benchmark = True


class Captured(_Training):
    """A perceptron's whole training step as one graph, on batches of 8,192 rows."""

    def build(self) -> tuple[nn.Module, list[tuple[Tensor, Tensor]]]:
        layers = [layer for _ in range(4) for layer in _feed_forward(1024)]
        batches = [(torch.randn(8192, 1024), torch.randint(1024, (8192,))) for _ in range(4)]
        return nn.Sequential(*layers), batches

    def start(self) -> None:
        self.inputs, self.labels = (tensor.clone() for tensor in self.batches[0])
        side = torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            for _ in range(3):
                self.train(self.inputs, self.labels)
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph, stream=side):
            self.loss = self.train(self.inputs, self.labels)

    def step(self, index: int) -> None:
        self.losses = []
        for inputs, labels in self.batches:
            self.inputs.copy_(inputs)
            self.labels.copy_(labels)
            self.graph.replay()
            self.losses.append(self.loss.clone())


class SharedGraphPool(Program):
    """A perceptron captured at 16 batch sizes, largest first, as inference servers do it."""

    tolerance = 1e-4

    @torch.no_grad()
    def __init__(self) -> None:
        torch.cuda.manual_seed(0)
        with torch.device("cuda"):
            self.model = nn.Sequential(*(layer for _ in range(4) for layer in _feed_forward(1024)))
            self.inputs = torch.zeros(2048, 1024)
        side, pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        torch.cuda.synchronize()
        batches = [self.inputs[:size] for size in range(2048, 0, -128)]
        with torch.cuda.stream(side):
            for batch in batches:
                self.model(batch)
        self.graphs = []
        for batch in batches:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=pool, stream=side):
                self.graphs.append((graph, self.model(batch)))

    def step(self, index: int) -> None:
        self.norms = []
        for graph, output in self.graphs:
            self.inputs.normal_()
            graph.replay()
            self.norms.append(torch.linalg.vector_norm(output, dim=1))

    def results(self) -> list[float]:
        return torch.cat(self.norms).tolist()

    def reserved(self) -> int:
        return torch.cuda.max_memory_reserved()
