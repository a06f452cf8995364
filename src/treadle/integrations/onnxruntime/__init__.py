"""ONNX Runtime's Python API, on Treadle.

Only `building.py` and `describing.py` import `onnx` and the compiler. A session that is in the
cache loads neither.
"""
