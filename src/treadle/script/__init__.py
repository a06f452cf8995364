"""TVMScript: the builder, the parser and the printer."""
