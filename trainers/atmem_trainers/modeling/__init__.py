"""The model wrapper, with its attention kernels, adapters and vision feature cache."""
