"""A slice of ONNX's node tests: the first for each operator. The command runs them all."""

import onnx_nodes
import pytest

REFUSED = {"DequantizePacked", "ImageDecoder"}


@pytest.fixture(scope="module")
def firsts():
    cases = [case for case in onnx_nodes.selected() if len(case.model.graph.node) == 1]
    return {case.model.graph.node[0].op_type: case for case in reversed(cases)}


def test_each_operator(firsts):
    outcomes = {name: onnx_nodes.outcome(case) for name, case in firsts.items()}
    failures = {name: got for name, got in outcomes.items() if got[0] not in ("pass", "rounding")}
    assert len(outcomes) > 180
    assert {name: got[0] for name, got in failures.items()} == dict.fromkeys(REFUSED, "refused"), (
        failures
    )
