"""From a caller's arguments to requests (`request_parser`), and from their progress to results."""
