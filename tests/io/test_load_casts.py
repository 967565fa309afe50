"""cm.load(dtype=...), against PyTorch's own conversions."""

import ml_dtypes
import numpy as np
import pytest
from support import MIB, random_bytes
from support.files import assert_same, entry, sample, write_header, write_npy, write_safetensors

import cudamem as cm

CODES = {
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
}


def hard_cases(name):
    """Every value of a narrow type. For a wide one, every tie and its neighbours too."""
    size = np.dtype(getattr(ml_dtypes, name, name)).itemsize
    if size < 4:
        return np.arange(256**size, dtype=f"u{size}").view(np.uint8)
    ties = np.concatenate([np.arange(2**16) << 16, (np.arange(2**13) + 0x38000) << 12])
    near = [0, 1, 0xFFF, 0x1000, 0x1001, 0x7FFF, 0x8000, 0x8001, 0xFFFF]
    singles = (ties[:, None] | near).astype("u4").reshape(-1).view("f4")
    if size == 4:
        return singles.view(np.uint8)
    with np.errstate(invalid="ignore"):  # a second rounding shows just past a tie
        doubles = np.concatenate([singles[::3].astype("f8") * (1 + 2**-40), [1e300, 1e-300]])
    return doubles.view(np.uint8)


@pytest.mark.parametrize("stored", CODES)
def test_every_pair_of_types_rounds_as_pytorch_does(tmp_path, stored):
    torch = pytest.importorskip("torch")
    names = [name for name in CODES if hasattr(torch, name)]
    if stored not in names:
        pytest.skip(f"this PyTorch has no {stored}")
    data = hard_cases(stored)
    source = torch.from_numpy(data).view(getattr(torch, stored))
    header = {"x": entry(CODES[stored], [len(source)], 0, len(data))}
    path = write_header(tmp_path / "a", header, data.tobytes())
    for name in names:
        dtype = getattr(torch, name)
        expected, loaded = source.to(dtype), cm.load(path, dtype=dtype)["x"].to_host()
        got = torch.from_numpy(loaded.view(np.uint8)).view(dtype)
        bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[dtype.itemsize]
        # PyTorch's own kernels disagree on which NaN they give, and its releases on whether
        # float8_e4m3fn saturates.
        same = (got.view(bits) == expected.view(bits)) | (got.float() + expected.float()).isnan()
        assert same.all(), (name, source[~same][:3])
        fits = source.double().abs() <= (448 if name == "float8_e4m3fn" else np.inf)
        assert torch.equal(got.float().isnan()[fits], expected.float().isnan()[fits]), name
        assert got.float().isnan()[source.double().isnan()].all(), name


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [
        ("bfloat16", [0x7FC0, 0x7F80, 0xFF80, 0x8000, 0x4780, 0x3380]),
        ("float16", [0x7E00, 0x7C00, 0xFC00, 0x8000, 0x7C00, 0x0001]),
        ("float8_e4m3fn", [0x7F, 0x7F, 0xFF, 0x80, 0x7F, 0]),
        ("float8_e5m2", [0x7F, 0x7C, 0xFC, 0x80, 0x7C, 0]),
        ("float8_e4m3fnuz", [0x80, 0x80, 0x80, 0, 0x80, 0]),
    ],
)
def test_special_values(tmp_path, dtype, expected):
    data = np.array([np.nan, np.inf, -np.inf, -0.0, 65520, 2**-24] * 7, "f4")
    got = cm.load(write_npy(tmp_path / "a", data), dtype=dtype).to_host()
    assert got.view(f"u{got.itemsize}").tolist() == expected * 7


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_vector_and_scalar_code_agree(tmp_path, dtype):
    """The last items of an array are converted one by one, so short ones take only that way."""
    for stored, wanted in [("float32", dtype), (dtype, "float32")]:
        size = np.dtype(stored).itemsize
        data = random_bytes(15 * 200 * size).tobytes()
        whole = {"x": entry(CODES[stored], [3000], 0, len(data))}
        short = {
            str(n): entry(CODES[stored], [15], 15 * size * n, 15 * size * (n + 1))
            for n in range(200)
        }
        at_once = cm.load(write_header(tmp_path / "a", whole, data), dtype=wanted)["x"]
        parts = cm.load(write_header(tmp_path / "b", short, data), dtype=wanted).values()
        assert_same(np.concatenate([part.to_host() for part in parts]), at_once.to_host())


def test_only_floats_are_cast_and_long_ones_whole(tmp_path):
    long = np.arange(3 * MIB + 1, dtype="f4") % 2039
    tensors = {"odd": sample(3, "u1"), "a": sample(5), "long": long, "b": sample(7, "f8")}
    loaded = cm.load(write_safetensors(tmp_path / "a", tensors), dtype=np.float16)
    for name, array in tensors.items():
        assert_same(loaded[name].to_host(), array if name == "odd" else array.astype("f2"))


class TestOut:
    @pytest.fixture
    def path(self, tmp_path):
        return write_safetensors(tmp_path / "a", {"x": sample(4), "n": sample(2, "i8")})

    def test_each_array_gets_its_own_type(self, path):
        out = {"x": cm.DeviceBuffer(4, "bfloat16")}
        loaded = cm.load(path, names=["x", "n"], out=out, dtype="out")
        assert_same(out["x"].to_host(), sample(4, "bfloat16"))
        assert_same(loaded["n"].to_host(), sample(2, "i8"))

    @pytest.mark.parametrize(
        ("name", "shape", "dtype", "message"),
        [
            ("x", 4, None, "nothing is cast without dtype='out'"),
            ("x", 4, "bfloat16", "it is float16, but dtype asks for bfloat16"),
            ("n", 2, "out", "only floating-point arrays are cast"),
        ],
    )
    def test_no_other_cast_is_made(self, path, name, shape, dtype, message):
        with pytest.raises(TypeError, match=rf"out\['{name}'\]: .*{message}"):
            cm.load(path, out={name: cm.DeviceBuffer(shape, "f2")}, dtype=dtype)


def test_packed_floats_are_not_passed_off_as_cast(tmp_path):
    path = write_header(tmp_path / "a", {"x": entry("F4", [4], 0, 2)}, b"ab")
    with pytest.raises(TypeError, match=r"/a\['x'\]: it is float4_e2m1fn_x2, which cannot be cast"):
        cm.load(path, dtype="bfloat16")
