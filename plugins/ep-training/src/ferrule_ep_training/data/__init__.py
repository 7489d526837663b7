"""From users' files to tokens on disk. Every stage streams, so memory does not grow with the text."""
