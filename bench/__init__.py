"""Benchmarks of granite_swa_kernels beside its peers. docs/benchmarks.md describes the commands and the method."""
