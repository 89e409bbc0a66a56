// This file is empty on purpose. It builds a stub called libtorch_cpu.so, and linking against that
// records our dependency on the real library, which `import torch` has loaded by the time we need
// it.
