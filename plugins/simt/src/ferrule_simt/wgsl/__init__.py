"""The kernels in WGSL. They are written once, in a small part of C, and translated from that."""
