"""`granite-swa tune`."""
