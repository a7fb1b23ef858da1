"""Other libraries that work with an enabled model."""
