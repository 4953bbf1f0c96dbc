"""STR-GRPO: rollouts with memory on and off, the sampling engines, and the training loop."""
