"""A cast never makes a finite value infinite."""

import math
import os
import re

import pytest
import torch
from harness import reshard, run
from models import load, save_model, write_layout

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
NAMES = {F16: "F16", BF16: "BF16", F32: "F32", F64: "F64"}
# The two dtypes, and the smallest value that overflows.
CASTS = [
    (F32, F16, 65520.0),
    (BF16, F16, 65536.0),
    (F64, F16, 65520 - 2**-9),  # It is rounded to F32 first.
    (F32, BF16, 2.0**128 - 2.0**119),
    (F64, BF16, 2.0**128 - 2.0**119 - 2.0**103),
    (F64, F32, 2.0**128 - 2.0**103),
]


def model_with(value, dtype, folder):
    tensor = torch.ones(700, 1000, dtype=dtype)
    tensor[0, :3] = torch.tensor([math.inf, -math.inf, math.nan])
    tensor[-1, -2] = value
    return save_model(folder, {"a": torch.ones(4, dtype=dtype), "w": tensor}), tensor


def assert_refused(value, to, out, *arguments):
    before = os.listdir(out.parent)
    result = run("reshard", *arguments, "--out", out)
    assert result.returncode == 2, result.stderr
    found = re.search(
        r"tensor 'w': its value (\S+) would become infinite as (\w+); ", result.stderr
    )
    assert found, result.stderr
    assert (float(found[1]), found[2]) == (value, NAMES[to])
    assert os.listdir(out.parent) == before


@pytest.mark.parametrize("source, to, value", CASTS)
def test_the_first_value_that_overflows_is_refused(source, to, value, tmp_path):
    model, tensor = model_with(-value, source, tmp_path / "model")
    assert tensor.to(to)[-1, -2].isinf()
    assert_refused(-value, to, tmp_path / "out", model, "--to", "fsdp=2", "--dtype", NAMES[to])


@pytest.mark.parametrize("source, to, value", CASTS)
def test_the_value_before_it_and_the_models_own_infinities_pass(source, to, value, tmp_path):
    before = torch.tensor(value, dtype=source).nextafter(torch.zeros((), dtype=source))
    model, tensor = model_with(before, source, tmp_path / "model")
    reshard(model, "", "dp=1", "--dtype", NAMES[to], "--out", tmp_path / "out")
    found = load(tmp_path / "out/rank-0.safetensors")["w"]
    torch.testing.assert_close(found, tensor.to(to), rtol=0, atol=0, equal_nan=True)


def test_a_hugging_face_folder_is_refused_in_the_same_words(tmp_path):
    model, _ = model_with(1e5, F32, tmp_path / "model")
    assert_refused(1e5, F16, tmp_path / "out", model, "--format", "hf", "--dtype", "f16")


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_layouts_dtype_is_checked_and_the_mend_works(transport, tmp_path):
    model, tensor = model_with(1e5, F32, tmp_path / "model")
    rule = {"match": "w", "placements": [{"shard": 1}], "transpose": True}
    rest = {"match": "*", "placements": ["replicate"]}
    narrow = write_layout(tmp_path / "narrow.json", "x=2", [rule | {"dtype": "f16"}, rest])
    assert_refused(1e5, F16, tmp_path / "out", model, "--to", narrow, "--transport", transport)
    wide = write_layout(tmp_path / "wide.json", "x=2", [rule | {"dtype": "F32"}, rest])
    reshard(model, "", wide, "--dtype", "f16", "--out", tmp_path / "out", transport=transport)
    found = load(tmp_path / "out/rank-1.safetensors")
    assert found["a"].dtype == F16 and torch.equal(found["w"], tensor[:, 500:].T)
