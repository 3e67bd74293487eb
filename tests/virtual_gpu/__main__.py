"Run Python with a virtual GPU, in its child processes too: python -m tests.virtual_gpu 'RTX 2080' -m pytest"

import os
import sys

from . import HERE, build, obstacle

if len(sys.argv) < 3:
    sys.exit(__doc__)
if why := obstacle():
    if os.environ.get("CI"):
        sys.exit(f"CI must run on the virtual GPU, but {why}.")
    print(f"Skipped the run on the virtual GPU, since {why}.")
    sys.exit(0)
build()  # here, or each worker would
os.environ["VIRTUAL_GPU"] = sys.argv[1]
paths = [str(HERE / "site"), str(HERE.parent), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.execv(sys.executable, [sys.executable, *sys.argv[2:]])
