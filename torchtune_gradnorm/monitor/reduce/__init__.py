"""Which rank holds what, the local sums, and the all-reduce that makes them global."""
