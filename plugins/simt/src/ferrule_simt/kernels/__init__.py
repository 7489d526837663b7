"""Kernel templates. Each file turns one kind of lowered kernel into the algorithms that run it."""
