"""Support for tests, Treadle's own and those written for TVM."""
