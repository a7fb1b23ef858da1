"""The attention layers of real models, which every backend must accept."""

import pytest
import torch

from tests.support import packed_call, padding_mask, random_call

LAYERS = {"window": 128, "full": None}
MODELS = {
    "granite-2b": {"heads": (20, 4), "dim": 128, "scale": 1 / 128},
    "granite-3b": {"heads": (20, 4), "dim": 64, "scale": 1 / 64},
    "gpt-oss": {"heads": (64, 8), "dim": 64},
}


@pytest.fixture(autouse=True)
def _never_refused(monkeypatch, backend):
    monkeypatch.setattr("tests.support.MAY_REFUSE", ())


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("model", MODELS)
def test_layer(model, layer, backend, device, half):
    dtype = torch.float16 if model == "gpt-oss" else half
    call = random_call(device, dtype, (1, 161), window=LAYERS[layer], **MODELS[model])
    call.replace(q=call.q * 8 if "scale" in call.options else call.q).verify(backend)


@pytest.mark.sanitizer
@pytest.mark.parametrize("path", ["window", "full", "decode", "window-masked", "window-packed"])
def test_each_kernel_once(path, backend, device, half):
    options = {"heads": (5, 1), "window": None if path == "full" else 128}
    if path == "window-masked":
        options["key_mask"] = padding_mask(203, (30, 203), (0, 170))
        options["key_mask"][1, 99] = False
    if path == "window-packed":
        call = packed_call(device, half, [141, 0, 3, 59], after=2, **options)
    else:
        call = random_call(device, half, (2, 1 if path == "decode" else 203), (2, 203), **options)
    call.verify(backend)


@pytest.mark.sanitizer
@pytest.mark.parametrize("layer", LAYERS)
def test_more_tiles_than_processors(layer, backend, runner, device, half):
    batch = 210 if runner == "gpu" else 7
    random_call(device, half, (batch, 21), heads=(5, 1), window=LAYERS[layer]).verify(backend)


@pytest.fixture(params=[False, True], ids=["default", "deterministic"])
def _determinism(request):
    torch.use_deterministic_algorithms(request.param)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("_determinism")
@pytest.mark.parametrize("layer", LAYERS)
def test_results_are_bitwise_repeatable(layer, backend, runner, request, device, half):
    """The simulator runs blocks and warps in a different order the second time."""
    if backend == "hopper" and layer == "full" and torch.are_deterministic_algorithms_enabled():
        with pytest.raises(RuntimeError, match="no fixed order, and deterministic algorithms were asked for"):
            random_call(device, half, (2, 150)).run(backend)
        return
    call = random_call(device, half, (4, 2049) if runner == "gpu" else (2, 150), window=LAYERS[layer])
    first = call.run(backend)
    if runner == "ptxsim" and backend != "eager":
        simulator = request.getfixturevalue("kernels")
        simulator.seed, simulator.early = 1, True
    for _ in range(5 if runner == "gpu" else 1):
        call.check_repeat(call.run(backend), first, backend)


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "queries", "window"), [("sm_86", 150, 128), ("sm_89", 1, 128), ("sm_120", 150, None)])
@pytest.mark.parametrize("backend", ["triton"])
def test_gpus_with_less_shared_memory(arch, queries, window, backend, runner):
    if runner != "ptxsim":
        pytest.skip("needs the simulator")
    with pytest.importorskip("ptxsim").device(arch, sm_count=4):
        random_call("cpu", torch.bfloat16, (2, queries), (2, 150), heads=(5, 1), window=window).verify(backend)
