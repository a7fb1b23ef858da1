"""docs/api.md stays true."""

import inspect
import re
from pathlib import Path

import pytest

import granite_swa_kernels

PAGE = Path(__file__).parents[1] / "docs" / "api.md"


def test_the_examples_run():
    examples = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    assert examples
    exec(compile("\n".join(examples), PAGE.name, "exec"), {})


@pytest.mark.parametrize("name", ["attention", "attention_varlen", "merge_attention"])
def test_the_signatures_are_the_real_ones(name):
    signature = inspect.signature(getattr(granite_swa_kernels, name))
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in signature.parameters.values()])
    assert f"{name}{bare}".replace("'", '"') in " ".join(PAGE.read_text().split())
