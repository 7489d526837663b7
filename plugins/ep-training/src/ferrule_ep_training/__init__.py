"""Training for Ferrule. The core imports this module to find the commands, so it loads nothing heavy."""
