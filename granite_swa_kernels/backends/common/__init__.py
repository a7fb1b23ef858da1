"""What the Triton and Gluon kernels share: the visibility rule, the softmax arithmetic and their arguments."""
