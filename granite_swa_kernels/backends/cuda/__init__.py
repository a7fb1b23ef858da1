"""The CUDA backend: the decode kernel in `csrc/`, for sm_80 and newer."""
