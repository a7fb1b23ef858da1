"""`granite-swa check`."""
