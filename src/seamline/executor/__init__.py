"""Runs a plan on one rank: traces it once into ops, and replays them for each step.

This is what vLLM calls the model runner. What vLLM calls the executor is `engine/supervision/`.
"""
