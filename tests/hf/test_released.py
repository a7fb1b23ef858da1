"""What earlier releases stored still loads and runs. `released/make.py` made the files."""

import copy
import io
import lzma
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from granite_swa_kernels import hf
from granite_swa_kernels.hf.cache import InPlaceLayer

from .tiny import CACHE, assert_same, assert_same_generation, by_name, generate

RELEASES = ("", "-2")  # how the names of the files of the first and the second end
IDS = torch.tensor([[3, 1, 4, 1, 5, 9, 2, 6, 5]])


def stored(name):
    return lzma.decompress((Path(__file__).parent / "released" / f"{name}.xz").read_bytes())


@pytest.fixture
def stock():
    shape, weights = pickle.loads(stored("weights.pickle"))
    model = transformers.GraniteSWAForCausalLM(transformers.GraniteSWAConfig(**shape)).eval()
    model.load_state_dict(weights)
    return model


def names_in(pickled):
    """What it takes from this package."""
    found = set()

    class Reader(pickle.Unpickler):
        def find_class(self, module, name):
            found.update([f"{module}.{name}"] * module.startswith("granite_swa_kernels"))
            return super().find_class(module, name)

    Reader(io.BytesIO(pickled)).load()
    return {name.removeprefix("granite_swa_kernels.") for name in found}


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("switch", ["wrapper", "enable"])
def test_a_pickled_model(switch, release, stock):
    ours = pickle.loads(stored(f"models{release}.pickle"))[switch]
    assert names_in(pickle.dumps(ours)) <= {f"hf.{name}" for name in hf.__all__}
    assert not any(x._forward_pre_hooks or x._state_dict_hooks or x._load_state_dict_pre_hooks for x in ours.modules())
    assert ours.config._attn_implementation == hf.NAME
    assert_same(ours(IDS).logits, stock(IDS).logits)
    for model in (ours, pickle.loads(pickle.dumps(ours)), hf.enable(copy.deepcopy(ours))):
        output = generate(model, IDS)
        assert_same_generation(output, generate(stock, IDS))
        assert isinstance(getattr(output, CACHE).layers[1], InPlaceLayer)


@pytest.mark.parametrize("name", ["base", "context_parallel", "switched_off", "no_replay"])
def test_the_second_releases_other_models(name, stock):
    ours = pickle.loads(stored("models-2.pickle"))[name]
    assert names_in(pickle.dumps(ours)) == {"hf.restore"}
    assert ours.config._attn_implementation == ("eager" if name == "switched_off" else hf.NAME)
    assert getattr(ours, "_granite_swa_replays", True) == (name != "no_replay")
    assert_same(by_name(ours)(IDS)[0], (stock.model if name == "base" else stock)(IDS)[0])


@pytest.mark.parametrize("kind", ["old", pytest.param("new", marks=pytest.mark.slow)])
def test_a_new_process_needs_no_import_to_open_a_pickle(kind, stock):
    pickled = stored("models-2.pickle") if kind == "old" else pickle.dumps(hf.enable(stock))
    subprocess.run(
        [sys.executable, "-c", "import pickle, sys; pickle.load(sys.stdin.buffer)"], input=pickled, check=True
    )


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("kind", ["dynamic", "static"])
def test_a_pickled_cache(kind, release, stock):
    ids, cache = pickle.loads(stored(f"caches{release}.pickle"))[kind]
    assert cache.get_seq_length() == ids.shape[1] - 1
    actual = generate(hf.enable(copy.deepcopy(stock)), ids, max_new_tokens=4, **{CACHE: cache})
    assert_same_generation(actual, generate(stock, ids, max_new_tokens=4))


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
@pytest.mark.parametrize("release", RELEASES)
@torch.no_grad()
def test_an_exported_program(release, stock):
    program = torch.export.load(io.BytesIO(stored(f"program{release}.pt2")))
    mask, positions = torch.arange(9)[None] > 2, torch.arange(9)[None] % 4
    padded, packed = program.module()(IDS, mask, positions)
    assert_same(padded, stock(IDS, attention_mask=mask).logits)
    assert_same(packed, stock(IDS, position_ids=positions, use_cache=False).logits)
