"""From the graph's operations to LLVM's text, already vectorised."""
