"""The optimizer step, checkpoints, metrics and export that both trainers share."""
