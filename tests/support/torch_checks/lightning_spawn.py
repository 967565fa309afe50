"""Lightning's ddp_spawn, whose worker inherits the run."""

import lightning
import torch

from support.torch_checks import both, run_checks
from support.torch_checks.helpers import assert_pooled


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def training_step(self, batch):
        assert_pooled()
        return (self.layer(batch) - 1).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@both
def ddp_spawn():
    model = Model()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        accelerator="cuda", devices=1, strategy="ddp_spawn", max_epochs=2, **quiet
    )
    trainer.fit(model, torch.utils.data.DataLoader(torch.randn(64, 8), batch_size=16))
    return model.layer.weight.tolist()


if __name__ == "__main__":
    run_checks()
