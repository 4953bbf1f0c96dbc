"""Runs the user's code for items under the task's rules: bound tools and the item runner."""
