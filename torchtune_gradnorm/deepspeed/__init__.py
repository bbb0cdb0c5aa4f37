"""Finds the gradients of a DeepSpeed engine."""
