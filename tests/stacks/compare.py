"""Trains a tiny gpt-oss with packing in a real stack under `granite-swa run`. scripts/stacks-test starts it.

Each step's loss and sink gradients are compared with those of transformers' eager attention, in this process, which has
nothing of this package. It runs each document of that step alone, with the weights that the stack had at that step.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import pandas
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GptOssConfig, GptOssForCausalLM, PreTrainedTokenizerFast, logging

STEPS, VOCAB, WINDOW = 3, 128, 8
LENGTHS = (23, 5, 17, 30, 9, 14, 27, 11, 20, 6, 25, 13) * 2
FIRST = 100  # document `i` begins with token `FIRST + i`, which occurs nowhere else
TOLERANCE = 1e-4
ENVIRONMENT = {
    "PYTHONPATH": os.pathsep.join([str(Path(__file__).with_name("site")), str(Path(__file__).parents[2])]),
    **dict.fromkeys(("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK", "AXOLOTL_DO_NOT_TRACK"), "1"),
    "WANDB_MODE": "disabled",
    "RAY_USAGE_STATS_ENABLED": "0",
    "WANDB_ERROR_REPORTING": "false",
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo",
    "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
    "HF_HOME": "hub",
    "VERL_USE_EXTERNAL_MODULES": "verl_on_cpu",
    "VERL_ENGINE_DEVICE": "cuda",
}


def prepare(folder):
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 64, "vocab_size": VOCAB}
    shape |= {"num_attention_heads": 8, "num_key_value_heads": 2, "num_local_experts": 2, "num_experts_per_tok": 2}
    config = GptOssConfig(**shape, sliding_window=WINDOW, initializer_range=0.1, pad_token_id=0, eos_token_id=1)
    model = GptOssForCausalLM(config)
    for layer in model.model.layers:
        torch.nn.init.normal_(layer.self_attn.sinks, mean=1.0)
    model.save_pretrained(folder / "model")
    words = Tokenizer(models.WordLevel({f"<{token}>": token for token in range(VOCAB)}, "<0>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<0>", eos_token="<1>", bos_token="<2>")
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    tokenizer.save_pretrained(folder / "model")
    return model, [[FIRST + i, *torch.randint(3, FIRST, (n - 1,)).tolist()] for i, n in enumerate(LENGTHS)]


def axolotl(folder, documents, attention):
    rows = [{"input_ids": x, "attention_mask": [1] * len(x), "labels": [-100, *x[1:]]} for x in documents]
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    config = {
        "base_model": "model",
        "attn_implementation": attention,
        "datasets": [{"path": "data.jsonl", "ds_type": "json", "type": None}],
        "sample_packing": True,
        "sequence_len": 64,
        "micro_batch_size": 2,
        "gradient_accumulation_steps": 1,
        "gradient_checkpointing": True,
        "max_steps": STEPS,
        "optimizer": "adamw_torch",
        "learning_rate": 0.01,
        "warmup_steps": 0,
        "max_grad_norm": 1e9,
        "bf16": False,
        "fp16": False,
        "dataset_num_proc": 1,
        "output_dir": "out",
    }
    (folder / "config.yml").write_text(json.dumps(config))
    return ["axolotl", "train", "config.yml"]


def verl(folder, documents, attention):
    def turn(role, tokens):
        return {"role": role, "content": " ".join(f"<{token}>" for token in tokens)}

    messages = [[turn("user", x[:1]), turn("assistant", x[1:])] for x in documents]
    pandas.DataFrame({"messages": messages}).to_parquet(folder / "data.parquet")
    options = f"""
        model.path=model model.use_remove_padding=True +model.override_config.attn_implementation={attention}
        data.train_files=data.parquet data.train_batch_size=6 data.num_workers=0
        engine.strategy=fsdp2 engine.use_torch_compile=False +engine.mixed_precision.param_dtype=fp32
        optim.lr=0.01 optim.clip_grad=1e9 trainer.total_training_steps={STEPS} trainer.logger=[console]
        trainer.device=cpu
    """
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=1"]
    return [*launcher, "-m", "verl.trainer.sft_trainer", *options.split()]


def errors(model, step, sequences):
    """Of the loss, and of each layer's sink gradient relative to its largest entry, if `sequences` each run alone."""
    model.load_state_dict(step["weights"])
    model.zero_grad()
    losses = []
    for ids in map(torch.tensor, sequences):
        each = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
        losses.append(each[ids[1:] < FIRST])
    loss = torch.cat(losses).mean()
    loss.backward()
    pairs = [(actual, model.get_parameter(name).grad) for name, actual in step["gradients"].items()]
    return abs(step["loss"] - loss.item()), max(((a - b).abs().max() / b.abs().max()).item() for a, b in pairs)


def matches(stack, attention, folder):
    model, documents = prepare(folder)
    assert model.config._attn_implementation == "eager"
    command = [sys.executable, "-m", "granite_swa_kernels", "run", *stack(folder, documents, attention)]
    done = subprocess.run(command, cwd=folder, env=os.environ | ENVIRONMENT, capture_output=True, text=True)
    log = done.stdout + done.stderr
    said = [line[line.index("granite-swa run:") :] for line in log.splitlines() if "granite-swa run:" in line]
    print(f"{stack.__name__} {version(stack.__name__)}, transformers {version('transformers')}, {attention}")
    if done.returncode or not any("enabled GptOssForCausalLM" in line for line in said):
        print(log)
        return False
    print(*said, sep="\n")
    good = True
    for index in range(STEPS):
        step = torch.load(folder / f"step{index}.pt")
        rows = [[documents[token - FIRST] for token in row if token >= FIRST] for row in step["tokens"].tolist()]
        alone = errors(model, step, [document for row in rows for document in row])
        leaking = errors(model, step, [[token for document in row for token in document] for row in rows])
        print(
            f"  step {index}: {sum(map(len, rows))} documents in {len(rows)} row(s), loss {step['loss']:.6f}. Errors of"
            f" loss and sink gradients: {alone[0]:.0e}, {alone[1]:.0e}. Against documents that see one another:"
            f" {leaking[0]:.0e}, {leaking[1]:.0e}"
        )
        good &= all(error < TOLERANCE for error in alone) and leaking[1] > 100 * TOLERANCE
    return good


def main():
    logging.disable_progress_bar()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stack", choices=("axolotl", "verl"))
    parser.add_argument("attentions", nargs="+")
    args = parser.parse_args()
    results = []
    for attention in args.attentions:
        with tempfile.TemporaryDirectory() as folder:
            results.append(matches({"axolotl": axolotl, "verl": verl}[args.stack], attention, Path(folder)))
    sys.exit(0 if all(results) else "a stack failed, or did not match transformers' eager attention")


if __name__ == "__main__":
    main()
