import pytest
import torch

from .v4_model import built_model

LAYER_0 = ("q", "kv", "kv_score", "index_q", "index_weights", "index_kv_score")
RECORDS = {"output", "1.q", "1.kv", "1.kv_score", *(f"0.{name}" for name in LAYER_0)}


@pytest.mark.parametrize("mode", ["DECODE", "TARGET_VERIFY", "EXTEND"])
def test_a_step_is_finite_and_the_same_on_one_stream_or_several(tmp_path, mode):
    with built_model(tmp_path) as rig:
        captured = rig.step(64, mode)
        assert rig.used_side_streams
        rig.step(65, mode)
        assert not rig.used_side_streams
    with built_model(tmp_path) as rig:
        eager = rig.step(64, mode, capturing=False)
        assert not rig.used_side_streams
    assert captured.keys() == eager.keys() == RECORDS
    for name, values in captured.items():
        assert values.isfinite().all() and values.any() and torch.equal(values, eager[name])
