"""Type rules and decompositions, by operator family."""
