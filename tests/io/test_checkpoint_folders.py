"""A folder gives the weights that transformers would load, or an error that names the rivals."""

import json
import re

import numpy as np
import pytest
from support.files import write_safetensors

import cudamem as cm

INDEX = "model.safetensors.index.json"
MODEL = "model.safetensors"


def series(*numbers, of=2, name="model-{:05}-of-{:05}.safetensors"):
    return [name.format(number, of) for number in numbers]


def fill(folder, files, indexes=()):
    """Each file holds one tensor, which is named after it."""
    for name in files:
        write_safetensors(folder / name, {name: np.zeros(1)})
    for name, shards in dict(indexes).items():
        (folder / name).write_text(json.dumps({"weight_map": {shard: shard for shard in shards}}))
    return folder


TWO = series(1, 2)
FP16 = series(1, 2, name="model.fp16-{:05}-of-{:05}.safetensors")
UNET = "diffusion_pytorch_model.safetensors"
UNET_FP16 = series(1, 2, name="diffusion_pytorch_model-{:05}-of-{:05}.fp16.safetensors")


@pytest.mark.parametrize(
    ("wanted", "others", "indexes"),
    [
        ([MODEL], FP16, {"model.safetensors.index.fp16.json": FP16}),
        ([MODEL], FP16, {"model.fp16.safetensors.index.json": FP16}),
        ([MODEL], ["model.fp16.safetensors", "model.non_ema.safetensors"], {}),
        ([MODEL], ["consolidated.safetensors"], {}),
        ([MODEL], [], {INDEX: TWO}),
        ([MODEL], [], {INDEX: [MODEL]}),
        ([UNET], UNET_FP16, {UNET + ".index.fp16.json": UNET_FP16}),
        (TWO, FP16, {"model.safetensors.index.fp16.json": FP16}),
        (TWO, [*FP16, "adapter_model.safetensors", "optimizer.safetensors"], {INDEX: TWO}),
        (FP16, [], {"model.safetensors.index.fp16.json": FP16}),
        (["model.fp16.safetensors", "vae.safetensors"], [], {}),
        (["adapter_model.safetensors"], [], {}),
        (series(0, 1), [], {}),
        (series(0, 1, 2), [], {}),
        (["MODEL-1-OF-2.SAFETENSORS", "model_002_of_002.safetensors"], [], {}),
        (series(1, 2, name="model.safetensors-{:05}-of-{:05}.safetensors"), [], {}),
        (["layer0.safetensors", "layer5.safetensors", "model-500.safetensors"], [], {}),
    ],
)
def test_the_files_that_are_read(tmp_path, wanted, others, indexes):
    assert sorted(cm.load(fill(tmp_path, wanted + others, indexes))) == sorted(wanted)


@pytest.mark.parametrize(
    ("files", "indexes", "both"),
    [
        ([MODEL, *TWO], {INDEX: TWO}, [MODEL, INDEX]),
        ([MODEL, TWO[0]], {INDEX: TWO}, [MODEL, INDEX]),
        ([MODEL, *TWO], {"other.safetensors.index.json": TWO}, [MODEL, "other"]),
        ([MODEL, *TWO], {}, [MODEL, TWO[0]]),
        ([MODEL, "adapter_model.safetensors"], {}, ["adapter_model", f" {MODEL}"]),
        ([*FP16, "model.bf16.safetensors"], {}, [FP16[0], "bf16"]),
        (["model.fp16.safetensors", "pytorch_model.bin"], {}, ["fp16", "pytorch_model.bin"]),
        (TWO, {INDEX: TWO[:1]}, [INDEX, TWO[1]]),
        (series(1, 2, 3, of=3), {INDEX: TWO}, [INDEX, "00001-of-00003"]),
        ([*TWO, "Model_3_OF_3.SafeTensors"], {INDEX: TWO}, [INDEX, "Model_3_OF_3"]),
        (["w1.safetensors", "w2.safetensors"], {INDEX: ["w1.safetensors"]}, [INDEX, "w2"]),
        (TWO + series(1, 2, 3, of=3), {}, ["of-00002", "of-00003"]),
        ([*TWO, "model-1-of-2.safetensors"], {}, [TWO[0], "model-1-of-2"]),
        ([TWO[0], "model-1-of-00002.safetensors"], {}, [TWO[0], "model-1-of"]),
    ],
)
def test_rivals_are_both_named(tmp_path, files, indexes, both):
    with pytest.raises(ValueError, match="it has both") as caught:
        cm.load(fill(tmp_path, files, indexes))
    assert all(name in str(caught.value) for name in both)
    for name, shards in indexes.items():  # naming one settles it
        if set(shards) <= set(files):
            assert list(cm.load(tmp_path / name)) == shards


@pytest.mark.parametrize(
    "files",
    [
        series(0, 2),
        series(1, 3),
        series(0, 1, 3, of=3),
        ["MODEL-00001-OF-00002.safetensors"],
        ["model_1_of_2.safetensors"],
        ["model-1of2.safetensors"],
        UNET_FP16[:1],
        [TWO[0], "." + TWO[1]],
        ["model-00001.safetensors", "model-00003.safetensors"],
    ],
)
def test_a_gap_is_refused(tmp_path, files):
    with pytest.raises(ValueError, match="it has only"):
        cm.load(fill(tmp_path, files))


@pytest.mark.parametrize("link", [TWO[1], INDEX])
def test_a_dangling_link_is_not_skipped(tmp_path, link):
    (fill(tmp_path, TWO[:1]) / link).symlink_to("gone")
    with pytest.raises(FileNotFoundError, match=re.escape(link)):
        cm.load(tmp_path)


def test_a_tensor_that_the_index_omits_is_loaded(tmp_path):
    fill(tmp_path, TWO, {INDEX: TWO})
    write_safetensors(tmp_path / TWO[1], dict.fromkeys([TWO[1], "added"], np.zeros(1)))
    assert list(cm.load(tmp_path)) == [*TWO, "added"]


def test_a_tensor_in_two_shards_of_an_index(tmp_path):
    fill(tmp_path, TWO, {INDEX: TWO})
    write_safetensors(tmp_path / TWO[1], dict.fromkeys(TWO, np.ones(1)))
    with pytest.raises(ValueError, match=f"{TWO[1]}: tensor .* is also in .*{TWO[0]}"):
        cm.load(tmp_path)
