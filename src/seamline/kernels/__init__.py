"""One kernel interface, and three backends behind it: a PyTorch reference, C++ for CPUs, and Triton."""
