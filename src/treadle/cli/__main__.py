"""`python -m treadle.cli` is the `treadle` command."""

from treadle.cli import main

main()
