"""Tells where a model runs, why it does not, and where two ways of running it part."""
