"""The DataScope benchmark and the simulated phone on which it runs."""
