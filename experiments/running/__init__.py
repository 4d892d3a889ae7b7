"""One run: its training, audits, metrics and folder."""
