"""Batches in the hands of transformers and Lightning. On the simulator, they run on the CPU."""

import numpy as np
import pytest
from support.loaders import numbered, order

import cudamem as cm
from cudamem.data import Documents, Loader, Packed, Padded


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


def tensors(torch, source, batch_size):
    if not cm.testing.is_simulated():
        with Loader(source, batch_size, shuffle=True, output="torch") as loader:
            yield from loader
        return
    for batch in Loader(source, batch_size, shuffle=True):
        buffers = {name: each for name, each in batch.items() if name != "max_seqlen"}
        yield batch | {name: torch.from_numpy(each.to_host()) for name, each in buffers.items()}


@pytest.fixture(scope="module", params=["sdpa", "eager"])
def model(request, torch):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=100,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        initializer_range=0.5,  # so that a token that sees too much has another loss
        attn_implementation=request.param,
    )
    device = "cpu" if cm.testing.is_simulated() else "cuda"
    return transformers.LlamaForCausalLM(config).eval().requires_grad_(False).to(device)


@pytest.fixture(scope="module")
def documents():
    rng = np.random.default_rng(0)
    return [rng.integers(0, 100, n) for n in (1, 48, *rng.integers(2, 30, 14))]


class TestTransformers:
    LENGTH = 48

    def loss(self, model, **inputs):
        return model(**inputs, use_cache=False, num_items_in_batch=1).loss.item()

    def one_by_one(self, torch, model, documents):
        rows = [torch.from_numpy(each)[None].to(model.device) for each in documents]
        return sum(self.loss(model, input_ids=row, labels=row) for row in rows)

    @pytest.mark.parametrize("split", [False, True])
    def test_packed_rows_have_the_loss_of_their_documents(self, torch, model, documents, split):
        pieces, ends = documents, np.cumsum([len(each) for each in documents])
        if split:
            cuts = np.union1d(ends[:-1], range(self.LENGTH, ends[-1], self.LENGTH))
            pieces = np.split(np.concatenate(documents), cuts)
        packed = merged = 0
        for batch in tensors(torch, Packed(Documents(documents), self.LENGTH, split=split), 4):
            inputs = {"input_ids": batch["input_ids"], "labels": batch["labels"]}
            packed += self.loss(model, **inputs, position_ids=batch["position_ids"])
            merged += self.loss(model, **inputs)
        expected = self.one_by_one(torch, model, pieces)
        assert packed == pytest.approx(expected, rel=1e-4)
        assert merged != pytest.approx(expected, rel=1e-3)

    def test_so_do_padded_rows(self, torch, model, documents):
        found = 0
        for batch in tensors(torch, Padded(Documents(documents), multiple=8), 5):
            labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
            found += self.loss(model, **batch, labels=labels)
        assert found == pytest.approx(self.one_by_one(torch, model, documents), rel=1e-4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("every", [{"every_n_epochs": 1}, {"every_n_train_steps": 2}], ids=str)
def test_lightning_goes_on_in_order_from_any_checkpoint(torch, tmp_path, every):
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []

        def training_step(self, batch):
            self.seen += batch.to_host().tolist()
            return self.weight.square()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def fit(checkpoint=None, callbacks=()):
        options = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        options |= {"enable_checkpointing": bool(callbacks), "callbacks": list(callbacks)}
        trainer, model = lightning.Trainer(accelerator="cpu", max_epochs=3, **options), Model()
        with Loader(numbered(12), 3, shuffle=True) as loader:
            trainer.fit(model, loader, ckpt_path=checkpoint)
        return model.seen

    saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **every)
    expected = [row for epoch in range(3) for row in order(12, 0, epoch)]
    assert fit(callbacks=[saver]) == expected
    for step in (4, 8) if "every_n_epochs" in every else (2, 4, 6, 8):
        assert fit(tmp_path / f"step={step}.ckpt") == expected[3 * step :], step
