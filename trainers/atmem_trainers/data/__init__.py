"""Tokenized samples, their batches, and their packing into prefix trees."""
