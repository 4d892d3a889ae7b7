"""The data that every layer shares: the problem, its batch, its solution and its failures."""
