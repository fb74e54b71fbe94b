"""The layout file that users have stored with earlier releases."""

import torch
from harness import ROOT, reshard
from models import load, save_model


def test_layout_1(tmp_path):
    names = ["a.q", "a.k", "expert.0", "expert.1", "strided", "first", "unused", "embedding"]
    whole = {name: torch.arange(32.0).reshape(8, 4) + 32 * i for i, name in enumerate(names)}
    model = save_model(tmp_path / "model", whole, {"heads": 4, "kv_heads": 1, "tied": True})
    reshard(model, None, ROOT / "tests/released/layout-1.json", "--out", tmp_path / "out")
    for rank, (dp, tp) in enumerate([(0, 0), (0, 1), (1, 0), (1, 1)]):
        expected = {
            "a.qk": torch.cat([whole["a.q"].chunk(2)[tp], whole["a.k"]]),
            "experts": whole[f"expert.{dp}"].T[None].bfloat16(),
            "strided": whole["strided"].chunk(2)[tp].chunk(2)[dp],
            "embedding": whole["embedding"],
            "head": whole["embedding"],
        } | ({"first": whole["first"]} if dp == 0 else {})
        found = load(tmp_path / f"out/rank-{rank}.safetensors")
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
