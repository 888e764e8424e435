"""The native backend: C++ kernels, with the instruction set chosen at run time. The sources are in csrc/."""
