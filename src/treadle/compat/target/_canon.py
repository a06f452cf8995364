"""The static methods of TVM's `Target` that turn a function's arguments into targets."""

from collections.abc import Mapping, Sequence
from typing import Any

from treadle.errors import CheckError
from treadle.target import Target


class Canon:
    @staticmethod
    def canon_target(target: Any) -> Target | None:
        return None if target is None else Target(target)

    @staticmethod
    def canon_target_and_host(target: Any, target_host: Any = None) -> tuple[Any, Any]:
        if target is None and target_host is None:
            return None, None
        [joined] = Canon.canon_multi_target_and_host(target, target_host)
        return joined, joined.host

    @staticmethod
    def canon_multi_target(multi_targets: Any) -> list[Target] | None:
        """Of one target, a list of them, or a dict from types of device to them."""
        if isinstance(multi_targets, Mapping) and not {"kind", "tag"} & multi_targets.keys():
            multi_targets = list(multi_targets.values())
        if isinstance(multi_targets, Sequence) and not isinstance(multi_targets, str):
            return list(map(Target, multi_targets))
        return None if multi_targets is None else [Target(multi_targets)]

    @staticmethod
    def canon_multi_target_and_host(target: Any, target_host: Any = None) -> list[Target]:
        if not (targets := Canon.canon_multi_target(target)):
            raise CheckError(f"expected one target or more, not {target!r}")
        return [one.with_host(target_host) for one in targets]

    @staticmethod
    def canon_target_map_and_host(
        target_map: Mapping[Any, Any], target_host: Any = None
    ) -> tuple[dict[Target, Any], Target | None]:
        joined = {Target(target, target_host): value for target, value in target_map.items()}
        return joined, next((target.host for target in joined if target.host), None)

    @staticmethod
    def target_or_current(target: Any) -> Target:
        return Target(target or Target.current(allow_none=False))
