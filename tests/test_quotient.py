"""GPU kernels divide by a reciprocal and a correction. The codes must be true division's."""

import shutil
import subprocess
from pathlib import Path

from tests.support import needs
from xpu.runtime import sources


def test_every_scale_at_every_rounding_boundary(tmp_path):
    if not shutil.which("cc"):
        needs.missing("cc", "no C compiler is on the path")
    program, source = tmp_path / "quotient", Path(__file__).with_name("quotient.c")
    flags = ["-O3", "-march=native", "-ffp-contract=off", "-fno-trapping-math"]
    subprocess.run(["cc", *flags, "-I", sources.ROOT, source, "-o", program, "-lm"], check=True)
    wrong, wrong_uncorrected = map(int, subprocess.check_output([program]).split())
    assert wrong == 0
    assert wrong_uncorrected > 0  # The search does reach the hard cases.
