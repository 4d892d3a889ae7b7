"""`fit`: time series and a model, posed for the training loop, and the result."""
