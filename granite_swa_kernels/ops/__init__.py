"""`torch.ops.granite_swa.*`: each op's arguments, checks, fake tensors, autograd, autocast and FLOP formula."""
