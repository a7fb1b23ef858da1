"""The Triton backend: every option, on sm_80 and newer."""
