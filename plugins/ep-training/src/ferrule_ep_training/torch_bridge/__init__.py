"""Runs PyTorch modules in Ferrule. PyTorch traces them, and Ferrule differentiates and compiles what it traced."""
