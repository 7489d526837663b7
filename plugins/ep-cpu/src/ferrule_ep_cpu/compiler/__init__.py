"""From a graph to an executable."""
