"""The reference backend, and the plain PyTorch that the kernels' definitions share. It runs on any device."""
