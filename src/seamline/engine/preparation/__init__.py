"""From the flags to a job for the ranks: the model, its plan, devices and cache sizes. It loads no weight."""
