import platform
import subprocess
import sys

import pytest

from fastai_mpt.hardware import heap

SCRIPT = """
import resource, runpy, sys

def faults():
    for _ in range(2):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        blocks = [b"x" * 2**23 for _ in range(20)]
        del blocks
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

with runpy.run_path(sys.argv[1])["keeping_freed_memory"]():
    print(faults())
print(faults())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
@pytest.mark.parametrize("environment, kept", [({}, True), ({"MALLOC_TRIM_THRESHOLD_": "1000000"}, False)])
def test_memory_is_kept_inside_the_block_only_and_the_users_settings_win(environment, kept):
    command = [sys.executable, "-c", SCRIPT, heap.__file__]
    inside, after = map(int, subprocess.check_output(command, env=environment).split())
    assert after > 0 and (inside < after / 10) == kept
