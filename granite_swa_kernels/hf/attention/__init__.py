"""The mask function and the attention functions that transformers calls, and the fused modules."""
