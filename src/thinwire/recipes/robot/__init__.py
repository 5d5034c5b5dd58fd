"""Reinforcement learning with TD3: a trainer, its samplers, and a peg-in-hole task."""
