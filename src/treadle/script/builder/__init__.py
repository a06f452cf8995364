"""TVMScript's builder: plain Python functions and `with` frames that assemble IR."""
