"""Every shipped table entry compiles and fits."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from granite_swa_kernels.backends import tables
from granite_swa_kernels.backends.declaration import CLASSES
from granite_swa_kernels.backends.registry import choices
from granite_swa_kernels.backends.tables import files

pytest.importorskip("triton")
CAPABILITIES = [80, 86, 90, 100, 120]


def compiled(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment |= {"PYTHONPATH": str(Path(__file__).parents[2]), "GRANITE_SWA_TUNED": str(Path(__file__).parent)}
    script = Path(__file__).with_name("compile_table.py")
    done = subprocess.run([sys.executable, script, *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.slow
@pytest.mark.parametrize("capability", CAPABILITIES)
def test_every_entry_compiles_and_fits(capability, runner):
    if runner == "gpu":
        pytest.skip("uses no GPU, and takes minutes")
    kernels = {(row["class"], row["kernel"]) for row in compiled(str(capability)) if row["backend"] == "triton"}
    assert kernels >= {(name, x) for name in CLASSES for x in ("forward", "backward_queries", "backward_keys")}
    assert kernels >= {(name, "decode") for name in CLASSES if name.startswith("decode")}


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_auto_takes_hand_synchronised_kernels_only_from_a_measured_table(capability):
    measured = tables.SHIPPED / f"sm_{capability}.json"
    for name, entry in tables.shipped(capability).items():
        for which in entry.keys() & {"forward", "backward", "kvcache"}:
            assert entry[which] in choices(name, capability)[which]
            if entry[which] not in ("triton", "torch"):
                assert "NVIDIA" in json.loads(measured.read_text())["device"]
                assert files.read(measured)[name][which] == entry[which]


def test_tune_is_offered_the_default_tiles_of_training():
    for name in (f"{work}/d{dim}/16bit" for work in ("window", "full") for dim in (64, 128)):
        entry = tables.shipped(80)[name]
        assert all(entry[key] in choices(name, 80)[key] for key in entry.keys() - {"triton.fp8"})


def test_all_that_the_released_tune_could_save_is_still_offered():
    for name, keys in json.loads(Path(__file__).with_name("released_choices.json").read_text()).items():
        offered = choices(name, 90)
        assert [(key, x) for key, values in keys.items() for x in values if x not in offered[key]] == []
