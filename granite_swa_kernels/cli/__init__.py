"""The `granite-swa` commands."""
