"""Where the data of a config come from."""
