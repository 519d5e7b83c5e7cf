"""Every variant compiles for sm90 and sm120, on the Tritons that engines pin and the newest."""

import json

import pytest

from sglang_wavefill.ops.sparse.config import configs_for
from sglang_wavefill.ops.sparse.spec import TOKEN_BYTES
from sglang_wavefill.planner.devices import ARCHITECTURES
from sglang_wavefill.planner.waves import ResourceUsage
from tests.helpers import overlay, run_python

pytestmark = [pytest.mark.host_only, pytest.mark.full]

TRITONS = ("triton-3.6", "triton-3.8", "triton-newest")
MAX_SHARED_BYTES = {90: 232_448, 120: 101_376}
MAX_SPILLED_BYTES = 16
MAX_SPILLED_BYTES_FOR_DSA = 64
MAX_SPILLED_BYTES_AT_64_HEADS = 160  # Its results alone take 128 of its 232 registers.


@pytest.mark.parametrize("capability", [90, 120])
@pytest.mark.parametrize("triton", TRITONS)
def test_every_config_compiles_and_fits(triton, capability):
    script = ("-m", "tests.ops.sparse.compile_variants", capability)
    done = run_python(*script, path=[overlay(triton)], TRITON_INTERPRET=None)
    assert done.returncode == 0, done.stderr
    report, sm = json.loads(done.stdout), ARCHITECTURES[f"sm{capability}"]
    assert (overlay(triton) / f"triton-{report['triton']}.dist-info").is_dir()
    assert report["one_binary"], "a shape caused a compile that the start-up check would not see"

    tuned = [kernel for kernel in report["kernels"] if kernel["name"] == "attend_gluon"]
    configs = [v for layout in TOKEN_BYTES for v in configs_for(sm, 128, layout=layout)]
    assert [(k["variant"], k["layout"]) for k in tuned] == [(v.name, v.layout) for v in configs]
    for kernel in report["kernels"]:
        assert kernel["shared_bytes"] <= MAX_SHARED_BYTES[capability], kernel
        widest = kernel.get("variant") == "wgmma64"
        spills = MAX_SPILLED_BYTES_FOR_DSA if kernel.get("layout") == "dsa" else MAX_SPILLED_BYTES
        spills = MAX_SPILLED_BYTES_AT_64_HEADS if widest else spills
        assert kernel["name"] == "attend_portable" or kernel["spilled_bytes"] <= spills, kernel
        # A merge may read lengths early: it starts only after the attention kernel's wait.
        assert kernel["name"].startswith("merge") or not kernel["reads_before_wait"], kernel
    for kernel, config in zip(tuned, configs, strict=True):
        assert kernel["copies_16_bytes"], kernel
        compiled = ResourceUsage(kernel["warps"], kernel["registers"], kernel["shared_bytes"])
        resident = compiled.ctas_per_sm(sm)
        assert resident == config.resource_usage.ctas_per_sm(sm), kernel
        assert resident * compiled.warps >= 8, kernel


def test_the_oldest_interpreter_agrees_with_the_reference():
    done = run_python("-m", "sglang_wavefill", "demo", "--cpu", path=[overlay("triton-3.6")])
    assert done.returncode == 0, done.stderr
    assert "NSPLIT=4: relative error" in done.stdout
