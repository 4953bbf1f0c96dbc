"""The engines that sample rollouts: in process, with padded `generate`, and on vLLM."""
