"""Rewrites of a lowered graph's steps, for fewer launches and fewer bytes."""
