import re

from tests.helpers import run_python


def test_without_a_gpu_it_plans_interprets_and_times_nothing():
    done = run_python(
        "-m", "sglang_wavefill", "demo", TRITON_INTERPRET=None, CUDA_VISIBLE_DEVICES=""
    )
    assert done.returncode == 0, done.stderr
    assert "RTX PRO 6000 (sm120, 188 SMs)" in done.stdout and "Nothing was timed" in done.stdout
    errors = [float(error) for error in re.findall(r"relative error (\S+)", done.stdout)]
    assert len(errors) == 2 and all(0 < error <= 6.7e-3 for error in errors)
