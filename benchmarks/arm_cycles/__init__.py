"""llvm-mca's cycles for the GEMM's inner loops on Arm."""
