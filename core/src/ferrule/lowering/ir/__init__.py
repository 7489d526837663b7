"""What lowering makes: kernels as plain data, their scalar expressions, and views of memory."""
