"""Runs a plan on one rank: traces it once into ops, and replays them for each step."""
