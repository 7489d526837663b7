"""What the OpenCL and CUDA providers share: kernels as C, pooled memory and the launch plan."""
