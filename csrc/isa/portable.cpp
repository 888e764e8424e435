// The kernels for any CPU.
#include "isa/portable.h"

#include "isa/compile_kernels.h"
