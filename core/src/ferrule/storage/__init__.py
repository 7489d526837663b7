"""Keeps compiled plans between processes. It is internal: a stored plan is only read by the code that wrote it."""

from ferrule.storage.codec import Unstorable

__all__ = ["Unstorable"]
