"""Rewrites of typed graphs."""
