"""From a caller's arguments to requests (`parser`), and from their progress to results (`output_builder`)."""
