"""TVMScript's parser: it walks Python's syntax tree, and calls the builder."""
