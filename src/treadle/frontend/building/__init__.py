"""What the importers build with: values of symbolic shape, and the operations that formats share.

An operation that has many options takes them as ONNX spells them, and is its converter as well.
"""
