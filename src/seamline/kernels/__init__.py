"""The kernels: defined once in `definitions`, and run by PyTorch (`reference`), C++ (`cpu`) or Triton (`triton`)."""
