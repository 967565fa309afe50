"""Published checkpoints load equal to what their own libraries load.

They take 640 MB, so they are downloaded only if CUDAMEM_TEST_DOWNLOADS is 1.
"""

import os

import pytest
from support.files import assert_same, values_of

import cudamem as cm


def fetch(name):
    if os.environ.get("CUDAMEM_TEST_DOWNLOADS") != "1":
        pytest.skip("set CUDAMEM_TEST_DOWNLOADS=1 to download models")
    hub = pytest.importorskip("huggingface_hub")
    try:
        return hub.snapshot_download(name, allow_patterns=["config.json", "model.safetensors"])
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")


def own_load(name, folder):
    if name.startswith("timm/"):
        return pytest.importorskip("timm").create_model(f"local-dir:{folder}", pretrained=True)
    transformers = pytest.importorskip("transformers")
    task = "Seq2SeqLM" if "t5" in name else "CausalLM"
    return getattr(transformers, f"AutoModelFor{task}").from_pretrained(folder)


def assert_equal(got, expected):
    for name, tensor in expected.items():
        assert_same(values_of(got[name]), values_of(tensor))


@pytest.mark.parametrize(
    "name", ["distilbert/distilgpt2", "google-t5/t5-small", "timm/resnet18.a1_in1k"]
)
def test_from_safetensors_and_from_torch_save(tmp_path, name):
    folder = fetch(name)
    torch, package = pytest.importorskip("torch"), pytest.importorskip("safetensors.torch")
    assert_equal(cm.load(folder), package.load_file(f"{folder}/model.safetensors"))

    state = own_load(name, folder).state_dict()
    expected = {key: tensor.clone() for key, tensor in state.items()}
    torch.save(state, tmp_path / "pytorch_model.bin")
    assert_equal(cm.load(tmp_path), expected)
    halves = {key: t.bfloat16() if t.is_floating_point() else t for key, t in expected.items()}
    assert_equal(cm.load(tmp_path, dtype=torch.bfloat16), halves)

    for source in (folder, tmp_path):  # in place, where tied weights are one array
        for tensor in state.values():
            tensor.zero_()
        cm.load(source, out=state)
        assert_equal(state, expected)
    (tmp_path / "pytorch_model.bin").unlink()
