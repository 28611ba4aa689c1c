"""demo.py BASE_PATH: train a model into BASE_PATH/1, and print a request for it."""

import os
import sys
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

if __name__ == "__main__":
    if not (export := Path(sys.argv[1], "1")).exists():
        from spiral import train

        print(f"Trained {export}: {train(export):.0%} of fresh points are put on the right arm.")
    print("When the server says that it is available, paste this into another terminal:\n")
    print(
        """  curl localhost:8501/v1/models/spiral:predict -d '{"instances": [[0.0, 0.5]]}'\n""",
        flush=True,
    )
