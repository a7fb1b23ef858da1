"""Writes `adapters.pickle.xz`: what a user of version 0.2.0 may have stored with `train_sinks` and `liger=True`.

Run it with that version first on the path, under the oldest torch and transformers that it supports:

    PYTHONPATH=CHECKOUT_OF_9c67dfe python tests/hf/released/make_adapters.py
"""

import lzma
import pickle
import tempfile
from pathlib import Path

import peft
import torch
import transformers

from granite_swa_kernels import GraniteSWAForCausalLM, hf

HERE = Path(__file__).parent
IDS = torch.tensor([[3, 1, 4, 1, 5, 9, 2, 6, 5]])


def base(kind=transformers.GraniteSWAForCausalLM):
    shape, weights = pickle.loads(lzma.decompress((HERE / "weights.pickle.xz").read_bytes()))
    model = kind(kind.config_class(**shape)).eval()
    model.load_state_dict(weights)
    return model


def step(model, optimizer):
    optimizer.zero_grad()
    model(IDS, labels=IDS).loss.backward()
    optimizer.step()
    return model(IDS).logits.detach()


def main():
    torch.manual_seed(0)
    config = peft.LoraConfig(r=1, target_modules=["q_proj"], task_type="CAUSAL_LM")
    model = hf.train_sinks(peft.get_peft_model(hf.enable(base()), config))
    optimizer = torch.optim.Adam([x for x in model.parameters() if x.requires_grad], 0.2)
    logits = {"ref": step(model, optimizer)}
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        logits["default"] = step(model, optimizer)
        state = pickle.dumps((model.state_dict(), optimizer.state_dict()))
        model.load_adapter(folder, "ref")
        model.save_pretrained(folder)
        files = {x.name: x.read_bytes() for x in Path(folder).glob("adapter_*")}
    model.zero_grad()
    stored = {"files": files, "state": state, "model": pickle.dumps(model)}
    logits["resumed"] = step(model, optimizer)
    liger = [hf.enable(x, liger=True) for x in (base(), base(GraniteSWAForCausalLM))]
    stored |= {"logits": logits, "liger": pickle.dumps(liger)}
    (HERE / "adapters.pickle.xz").write_bytes(lzma.compress(pickle.dumps(stored)))


if __name__ == "__main__":
    main()
