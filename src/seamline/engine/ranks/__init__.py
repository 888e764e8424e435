"""One rank, its process, and the parent that forks a host's ranks."""
