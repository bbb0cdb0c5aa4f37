"""The output folder: exported weights, resumable state, and what earlier runs left there."""
