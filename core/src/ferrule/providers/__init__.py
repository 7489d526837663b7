"""Execution providers: their contract, and how they are found."""
