"""Runs a job on Ray Train. Only `launch` may be imported before Ray has been told to stay on this machine."""
