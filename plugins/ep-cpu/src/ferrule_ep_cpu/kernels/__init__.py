"""Code generators, one for each kind of kernel."""
