# Python and the CPU builds of torch and torchvision, for the slim install. The "generic" torch
# comes without Intel's MKL, which is large and which the plugin's own kernels do not need.
name: vllm-backend-plugin
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.11
  - pytorch=2.13.*=cpu_generic*
  - torchvision=0.28.*=cpu*
