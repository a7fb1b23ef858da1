"""The implementations of attention. Each is a folder that declares a `declaration.Backend`."""
