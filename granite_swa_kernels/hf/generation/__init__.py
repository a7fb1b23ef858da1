"""The decode step of `generate`: fused, and replayed from a CUDA graph."""
