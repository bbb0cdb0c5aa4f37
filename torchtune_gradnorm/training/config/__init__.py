"""Reading the config: its file and overrides, its plain keys, and its components."""
