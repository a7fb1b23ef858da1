"""The docs stay true."""

import inspect
import re
from pathlib import Path

import pytest

import granite_swa_kernels

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"


def run_examples(text):
    examples = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert examples
    exec("\n".join(examples), {})


@pytest.mark.parametrize("page", ["api.md", "decoding.md", "flash_attn.md"])
def test_the_examples_run(page):
    run_examples((DOCS / page).read_text())


@pytest.mark.parametrize(
    "page",
    [
        ROOT / "README.md",
        pytest.param(ROOT / "README.md", marks=[pytest.mark.gpu, pytest.mark.core], id="README.md on a GPU"),
        DOCS / "transformers.md",
        DOCS / "generation.md",
        DOCS / "adapters.md",
    ],
    ids=lambda page: page.name,
)
def test_the_examples_with_a_model_run_on_a_tiny_one(page, tmp_path, monkeypatch, sized):
    from tests.hf.tiny import stock_model, tokenizer

    monkeypatch.chdir(tmp_path)
    stock_model().save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    text = page.read_text().replace("ibm-granite/granite-swash-2b", str(tmp_path))
    run_examples(sized(text.replace("1024", "16").replace("max_new_tokens=32", "max_new_tokens=12"), text))


@pytest.mark.parametrize("name", granite_swa_kernels.__all__)
def test_the_signatures_are_the_real_ones(name):
    signature = inspect.signature(getattr(granite_swa_kernels, name))
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in signature.parameters.values()])
    text = (DOCS / "api.md").read_text() + (DOCS / "decoding.md").read_text()
    assert f"{name}{bare}".replace("'", '"') in " ".join(text.split())


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(DOCS.glob("*.md"))], ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(
        r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", re.sub(r"(?s)```.*?```", "", page.read_text())
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]
