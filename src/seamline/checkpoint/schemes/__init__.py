"""Quantised safetensors checkpoints: what their configs declare, and how several tensors make one weight."""
