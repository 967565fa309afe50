"""PyTorch programs that test_torch.py runs twice: plainly, and under `cudamem run`.

PyTorch imports slowly, so each module is one process with many checks. A check marked `both` must
give the same result both ways. One marked `ours` runs only on cudamem, and asserts for itself.
"""

import gc
import json
import os
import traceback

INSTALLED = os.environ.get("CHECKS_WAY") == "cudamem"
_checks = []


class SkipError(Exception):
    pass


def both(check):
    _checks.append(check)
    return check


def ours(check):
    return both(check) if INSTALLED else check


def run_checks():
    import torch

    torch.backends.cudnn.allow_tf32 = False
    for check in _checks:
        torch.manual_seed(0)
        try:
            outcome = ["passed", check()]
        except SkipError as skipped:
            outcome = ["skipped", str(skipped)]
        except BaseException:
            outcome = ["failed", traceback.format_exc()]
        print(f"\ncheck {json.dumps([check.__name__, *outcome])}", flush=True)
        gc.collect()
