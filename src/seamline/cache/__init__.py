"""Bookkeeping for the KV cache: which request holds which page, and which prefixes can be reused."""
