"""Registers MinAtar's games, which Gymnasium no longer finds through their entry point."""

from minatar.gym import register_envs

register_envs()
