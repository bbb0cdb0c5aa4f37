"""The optimizer metrics: norms of the weights, the first moments and the updates."""
