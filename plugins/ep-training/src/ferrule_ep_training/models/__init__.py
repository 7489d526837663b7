"""The model before and after training: where it comes from, which weights change, and what is written."""
