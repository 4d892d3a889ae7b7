"""The entry: from what a user passes to `solve` or `steady_state`, to a `Problem` and back."""
