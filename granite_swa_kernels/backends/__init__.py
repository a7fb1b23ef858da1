"""The implementations of attention. Each is a module with the functions of `problem.Backend`."""
