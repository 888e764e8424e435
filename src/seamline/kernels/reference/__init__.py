"""The reference backend: plain PyTorch, written to be read. It is the specification of the fast backends."""
