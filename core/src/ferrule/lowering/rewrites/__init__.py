"""First, rewrites shape the graph for kernels."""
