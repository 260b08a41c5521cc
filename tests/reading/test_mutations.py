"""Whatever is done to a file, convert gives a module or a BridgeError."""

import pytest

import onnx2torch_bridge as bridge
from tests.reading.mutations import mutant


@pytest.mark.parametrize("first_seed", range(0, 6000, 2000))
def test_only_bridge_errors_escape(first_seed):
    outcomes = set()
    for seed in range(first_seed, first_seed + 2000):
        try:
            bridge.convert(mutant(seed))
            outcomes.add("converted")
        except bridge.BridgeError:
            outcomes.add("refused")
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    assert outcomes == {"converted", "refused"}
