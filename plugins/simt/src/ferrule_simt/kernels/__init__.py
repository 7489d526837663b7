"""Kernel templates. Each file turns one kind of lowered kernel into the ways to run it."""
