"""docs/api.md and docs/flash_attn.md stay true."""

import inspect
import re
from pathlib import Path

import pytest

import granite_swa_kernels

PAGE = Path(__file__).parents[1] / "docs" / "api.md"


@pytest.mark.parametrize("page", [PAGE, PAGE.with_name("flash_attn.md")], ids=lambda page: page.name)
def test_the_examples_run(page):
    examples = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    assert examples
    exec(compile("\n".join(examples), page.name, "exec"), {})


@pytest.mark.parametrize("name", granite_swa_kernels.__all__)
def test_the_signatures_are_the_real_ones(name):
    signature = inspect.signature(getattr(granite_swa_kernels, name))
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in signature.parameters.values()])
    assert f"{name}{bare}".replace("'", '"') in " ".join(PAGE.read_text().split())
