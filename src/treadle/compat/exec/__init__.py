"""`tvm.exec`, of which there is only the entry point of disco's workers."""
