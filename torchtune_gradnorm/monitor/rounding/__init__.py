"""`update_rounding=stochastic`: Adam steps on bf16 weights that lose no update on average."""
