"""demo.py BASE_PATH: train a model into BASE_PATH/1, serve it, and print a request for it."""

import os
import subprocess
import sys
from pathlib import Path

HERE, TENSERVE = Path(__file__).parent, Path(sys.executable).with_name("tenserve")
TRAIN = "import sys, pathlib, spiral; print(f'{spiral.train(pathlib.Path(sys.argv[1])):.0%}')"
CURL = """curl localhost:8501/v1/models/spiral:predict -d '{"instances": [[0.0, 0.5]]}'"""


def train(export: Path) -> None:
    """In a process of its own, whose chatter is shown only if it fails."""
    print("Training a small model.", flush=True)
    done = subprocess.run(
        [sys.executable, "-c", TRAIN, export], cwd=HERE, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr)
    print(
        f"It puts {done.stdout.split()[-1]} of fresh points on the right arm of a spiral.",
        flush=True,
    )


if __name__ == "__main__":
    if not (export := Path(sys.argv[1], "1").absolute()).exists():
        train(export)
    server = os.getpid()
    if os.fork():  # So that the server is the process that Ctrl-C and `kill` reach.
        os.execv(
            TENSERVE,
            [TENSERVE, "serve", "--model_name=spiral", f"--model_base_path={export.parent}"],
        )
    try:
        while os.getppid() == server:
            if not subprocess.run(
                [TENSERVE, "wait", "spiral", "--timeout=2"], capture_output=True
            ).returncode:
                print(f"\nPaste this into another terminal. Ctrl-C stops the server.\n\n  {CURL}\n")
                break
    except KeyboardInterrupt:
        sys.exit(130)
