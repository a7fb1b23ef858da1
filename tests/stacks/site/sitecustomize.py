"""Records each training step of any stack for compare.py, and changes nothing."""

from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

step, models, backward = {}, [], torch.Tensor.backward


def whole(x):
    return (x.full_tensor() if hasattr(x, "full_tensor") else x).detach().cpu().clone()


def note_inputs(module, args, kwargs, output):
    if type(module).__name__.endswith("GptOssForCausalLM"):
        models[:] = [module]
        step["tokens"] = kwargs["input_ids"].cpu()


def note_loss(loss, *args, **kwargs):
    step["loss"] = loss.item()
    return backward(loss, *args, **kwargs)


def save_step(optimizer, args, kwargs):
    parameters = dict(models[0].named_parameters())
    step["weights"] = {name: whole(x) for name, x in parameters.items()}
    step["gradients"] = {name: whole(x.grad) for name, x in parameters.items() if name.endswith("sinks")}
    torch.save(step, f"step{len(list(Path().glob('step*.pt')))}.pt")


torch.nn.modules.module.register_module_forward_hook(note_inputs, with_kwargs=True)
torch.Tensor.backward = note_loss
register_optimizer_step_pre_hook(save_step)
