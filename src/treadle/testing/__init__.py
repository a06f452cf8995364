"""What tests of Treadle, and tests written for TVM, are built from. It needs pytest."""
