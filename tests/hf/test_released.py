"""What version 0.1.0 stored still loads and runs. `released/make.py` made the files."""

import copy
import io
import lzma
import pickle
from pathlib import Path

import pytest
import torch
import transformers

from granite_swa_kernels import hf
from granite_swa_kernels.hf.cache import InPlaceLayer

from .tiny import CACHE, assert_same, assert_same_generation, generate

IDS = torch.tensor([[3, 1, 4, 1, 5, 9, 2, 6, 5]])


def stored(name):
    return lzma.decompress((Path(__file__).parent / "released" / f"{name}.xz").read_bytes())


@pytest.fixture
def stock():
    shape, weights = pickle.loads(stored("weights.pickle"))
    model = transformers.GraniteSWAForCausalLM(transformers.GraniteSWAConfig(**shape)).eval()
    model.load_state_dict(weights)
    return model


@pytest.mark.parametrize("switch", ["wrapper", "enable"])
def test_a_pickled_model(switch, stock):
    ours = pickle.loads(stored("models.pickle"))[switch]
    assert ours.config._attn_implementation == hf.NAME
    assert_same(ours(IDS).logits, stock(IDS).logits)
    for model in (ours, pickle.loads(pickle.dumps(ours)), hf.enable(copy.deepcopy(ours))):
        output = generate(model, IDS)
        assert_same_generation(output, generate(stock, IDS))
        assert isinstance(getattr(output, CACHE).layers[1], InPlaceLayer)


@pytest.mark.parametrize("kind", ["dynamic", "static"])
def test_a_pickled_cache(kind, stock):
    ids, cache = pickle.loads(stored("caches.pickle"))[kind]
    assert cache.get_seq_length() == ids.shape[1] - 1
    actual = generate(hf.enable(copy.deepcopy(stock)), ids, max_new_tokens=4, **{CACHE: cache})
    assert_same_generation(actual, generate(stock, ids, max_new_tokens=4))


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
@torch.no_grad()
def test_an_exported_program(stock):
    program = torch.export.load(io.BytesIO(stored("program.pt2")))
    mask, positions = torch.arange(9)[None] > 2, torch.arange(9)[None] % 4
    padded, packed = program.module()(IDS, mask, positions)
    assert_same(padded, stock(IDS, attention_mask=mask).logits)
    assert_same(packed, stock(IDS, position_ids=positions, use_cache=False).logits)
