"""Rewrites and schedules that suit only a CPU."""
