"""Training that saves in the background and resumes. Run it with a file and a step to die after."""

import hashlib
import os
import signal
import sys

import torch

import cudamem as cm

STEPS, EVERY = 24, 4


def main(path, last_step):
    torch.use_deterministic_algorithms(True)
    torch.manual_seed(0)
    nn = torch.nn
    model = nn.Sequential(
        nn.Embedding(4096, 512), nn.Linear(512, 512), nn.Dropout(), nn.Linear(512, 4096)
    ).cuda()
    model[3].weight = model[0].weight
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    start = 0
    if os.path.exists(path):
        names = ["model", "optimizer", "schedule", "random", "step"]
        state = cm.load(path, names=names, out={"model": model.state_dict()}, output="torch")
        optimizer.load_state_dict(state["optimizer"])
        schedule.load_state_dict(state["schedule"])
        torch.cuda.set_rng_state(state["random"])
        start = state["step"]
    for step in range(start + 1, STEPS + 1):
        tokens = torch.randint(4096, (257,), device="cuda")
        targets = nn.functional.one_hot(tokens[1:], 4096)
        (-(model(tokens[:-1]).log_softmax(1) * targets).sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % EVERY == 0:
            parts = {"model": model, "optimizer": optimizer, "schedule": schedule}
            state = {name: part.state_dict() for name, part in parts.items()}
            cm.save_async(path, state | {"random": torch.cuda.get_rng_state(), "step": step})
        if step == last_step:
            os.kill(os.getpid(), signal.SIGKILL)
    moments = [tensor for state in optimizer.state.values() for tensor in state.values()]
    tensors = [tensor.detach().cpu().numpy() for tensor in [*model.parameters(), *moments]]
    print(start, hashlib.sha256(b"".join(tensor.tobytes() for tensor in tensors)).hexdigest())


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
