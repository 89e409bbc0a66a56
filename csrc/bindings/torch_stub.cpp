// Empty on purpose. Linking against a library of this name records the dependency on
// libtorch_cpu.so, which the dynamic loader then finds already loaded by `import torch`.
