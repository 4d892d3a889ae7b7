"""What a fitted model gives: predictions, uncertainty, scores, plots and its file."""
