"""Third, nodes are fused into groups, groups become steps, and the steps are assembled into a module."""
