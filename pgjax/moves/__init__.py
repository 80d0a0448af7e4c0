"""Moves of θ that leave the joint posterior invariant."""
