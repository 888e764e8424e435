"""All ranks as the front process holds them: starting them, sending steps, and noticing a death or a stall."""
