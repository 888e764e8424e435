"""Several hosts: how they meet, what they must agree on, and what a host other than 0 does."""
