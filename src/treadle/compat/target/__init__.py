"""`tvm.target`."""

from treadle.target.target import Target, TargetKind

from .._modules import lazy


def cuda(model: str = "unknown", arch: str | None = None, options: str | None = None) -> Target:
    return Target(f"cuda {f'-arch={arch}' if arch else ''} {options or ''}")


__getattr__ = lazy(__name__, "target")
