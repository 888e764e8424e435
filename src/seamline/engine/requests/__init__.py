"""From a caller's arguments to requests, and from their progress to results."""
