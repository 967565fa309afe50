"""Fine-tune a causal language model on a Hugging Face data set on disk; stop, and resume.

    python examples/fine_tune.py --steps 20
    torchrun --nproc-per-node 2 examples/fine_tune.py    # goes on from step 20, on two ranks

`--data` is a folder from `save_to_disk` with an `input_ids` column, and `--model` is whatever
`from_pretrained` takes. Without them, this makes up a data set and a tiny Llama. It needs PyTorch,
transformers and datasets. With CUDAMEM_DRIVER=sim it trains on the CPU.
"""

import argparse
import os
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
import torch.distributed as dist
import transformers

import cudamem as cm

VOCABULARY = 64


def parse_arguments() -> argparse.Namespace:
    """Return the command line's options."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", help="a tokenized data set")
    parser.add_argument("--model", help="a pretrained model's name or folder")
    parser.add_argument("--out", type=Path, default=Path("fine-tuned"), help="for the checkpoint")
    parser.add_argument("--length", type=int, default=64, help="tokens in a row")
    parser.add_argument("--batch", type=int, default=8, help="rows in a step, on all ranks")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--rate", type=float, help="the learning rate")
    parser.add_argument("--steps", type=int, help="stop after this many more")
    return parser.parse_args()


def make_up_data(folder: Path) -> None:
    """Save documents of very different lengths, each of which counts up from some token."""
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(2.5, 0.9, 600).astype(int) + 2
    documents = [(rng.integers(VOCABULARY) + np.arange(n)) % VOCABULARY for n in lengths]
    datasets.Dataset.from_dict({"input_ids": documents}).save_to_disk(folder)


def make_model(name: str | None) -> torch.nn.Module:
    """Return the model, the same on every rank."""
    torch.manual_seed(0)
    if name is not None:
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=2, **sizes)
    return transformers.LlamaForCausalLM(config)


def summed_loss(model: torch.nn.Module, batch: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the loss on all of a packed batch's labels, and their number."""
    inputs = {name: batch[name] for name in ("input_ids", "position_ids", "labels")}
    if isinstance(inputs["labels"], cm.DeviceBuffer):  # on the simulator
        inputs = {name: torch.from_numpy(buf.to_host()) for name, buf in inputs.items()}
    # With no mask and no cache, transformers keeps documents apart by their positions.
    loss = model(**inputs, use_cache=False, num_items_in_batch=1).loss
    return loss, (inputs["labels"] != -100).sum()


def total(value: torch.Tensor) -> torch.Tensor:
    """Return the sum over all ranks."""
    if dist.is_initialized():
        dist.all_reduce(value)
    return value


@torch.no_grad()
def evaluate(model: torch.nn.Module, loader: cm.data.Loader) -> float:
    """Return the mean loss. The ranks may take different numbers of steps."""
    sums = torch.zeros(2, device=model.device)
    for batch in loader:
        sums += torch.stack(summed_loss(model.eval(), batch))
    model.train()
    loss, labels = total(sums)
    return float(loss / labels)


def train(options: argparse.Namespace, device: torch.device, rank: int, ranks: int) -> None:
    """Go on from the checkpoint if there is one, and leave one behind."""
    if options.batch % ranks:
        raise SystemExit(f"--batch must be a multiple of the {ranks} ranks")
    data = datasets.load_from_disk(options.data)
    docs = cm.data.Documents(data, column="input_ids")
    order = np.random.default_rng(0).permutation(len(docs))
    held_out, kept = np.split(order, [len(docs) // 20])
    common = {"batch_size": options.batch // ranks}
    common["output"] = "torch" if device.type == "cuda" else "cudamem"
    training, validation = (
        cm.data.Packed(docs[np.sort(part)], options.length, split=False)
        for part in (kept, held_out)
    )
    loader = cm.data.Loader(training, shuffle=True, drop_last=True, **common)
    checker = cm.data.Loader(validation, even=False, **common)

    model = make_model(options.model).to(device)
    shared = torch.nn.parallel.DistributedDataParallel(model) if ranks > 1 else model
    optimizer = torch.optim.AdamW(model.parameters(), options.rate or 2e-5)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    checkpoint = options.out / "checkpoint.pt"
    if checkpoint.exists():
        for name, state in torch.load(checkpoint, "cpu", weights_only=True).items():
            parts[name].load_state_dict(state)

    steps = 0
    while loader.epoch < options.epochs and steps != options.steps:
        for batch in loader:
            loss, labels = summed_loss(shared, batch)
            (loss * ranks / total(labels).clamp(min=1)).backward()  # DDP divides by the ranks
            optimizer.step()
            optimizer.zero_grad()
            if (steps := steps + 1) == options.steps:
                break
    loss = evaluate(model, checker)
    if rank == 0:
        unfinished = checkpoint.with_suffix(".tmp")
        torch.save({name: part.state_dict() for name, part in parts.items()}, unfinished)
        unfinished.replace(checkpoint)
        position = loader.state_dict()["position"]
        print(
            f"{steps} steps to row {position} of epoch {loader.epoch}; validation loss {loss:.5f}"
        )


def main() -> None:
    """Run alone, or as one of torchrun's processes."""
    options, device = parse_arguments(), torch.device("cpu")
    if not cm.testing.is_simulated():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % cm.device_count())
        torch.cuda.set_device(device)
    rank, ranks = 0, 1
    if dist.is_torchelastic_launched():
        # Unlike NCCL, Gloo lets processes share a GPU.
        crowded = device.type == "cpu" or int(os.environ["LOCAL_WORLD_SIZE"]) > cm.device_count()
        dist.init_process_group("gloo" if crowded else "nccl")
        rank, ranks = dist.get_rank(), dist.get_world_size()
    options.out.mkdir(parents=True, exist_ok=True)
    if options.model is None:
        options.rate = options.rate or 3e-3
    if options.data is None:
        options.data = options.out / "data"
        if rank == 0 and not options.data.exists():
            make_up_data(options.data)
        if dist.is_initialized():
            dist.barrier()
    train(options, device, rank, ranks)
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
