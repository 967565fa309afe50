"""Train a small PyTorch model on cudamem's pool. Needs a GPU, PyTorch and, once, a C++ compiler."""

import torch

import cudamem as cm

cm.install("torch")

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(64, 512), torch.nn.GELU(), torch.nn.Linear(512, 1))
model.cuda()
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

for step in range(201):
    inputs = torch.randn(1024 + 16 * step, 64, device="cuda")  # a new size at every step
    loss = torch.nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 50 == 0:
        print(f"step {step:3}: loss {loss.item():.3f}")

print(f"PyTorch's peak: {torch.cuda.max_memory_allocated() / 2**20:.1f} MiB")
print(cm.get_pool().report())
