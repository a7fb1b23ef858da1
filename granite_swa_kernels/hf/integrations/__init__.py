"""PEFT, Liger and context parallelism."""
