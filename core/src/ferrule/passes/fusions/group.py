"""The group that every fusion joins."""

from ferrule.passes.driver import Rewrites

fusions = Rewrites("fusions")
