"""With this folder on the path, vLLM's GPU wheel runs its engine on a CPU. Its Triton kernels need the interpreter."""


def platform():
    return "on_cpu_platform.Platform"
