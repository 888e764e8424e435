"""Runs a plan on one rank: homes, the residual stream, owed values, fusions and the audit."""
