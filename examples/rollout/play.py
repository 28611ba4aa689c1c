"""python -m examples.rollout.play: a bad model is turned back, and a good one promotes itself.

Watch it at http://127.0.0.1:8501/ui. Flags are passed on to the server.
"""

import json
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import Counter
from pathlib import Path

from examples.spiral import points, train

TENSERVE = Path(sys.executable).parent / "tenserve"
ROLLOUT = {"step_seconds": 4, "min_requests": 50, "min_top1_agreement": 0.9}
PORT = next((flag.split("=")[1] for flag in sys.argv if flag.startswith("--rest_api_port=")), 8501)
URL = f"http://127.0.0.1:{PORT}"


def tenserve(*arguments: object) -> None:
    subprocess.run([TENSERVE, *map(str, arguments)], check=True)


def send_traffic_until_judged(version: int) -> None:
    answers: Counter[str] = Counter()
    for point in points(20_000)[0].tolist():
        body = json.dumps({"instances": [point]}).encode()
        with urllib.request.urlopen(f"{URL}/v1/models/spiral:predict", body) as reply:
            answers[reply.headers["X-Model-Version"]] += 1
        if answers.total() % 50 == 0:
            with urllib.request.urlopen(f"{URL}/admin/models/spiral") as reply:
                states = {each["version"]: each["state"] for each in json.load(reply)["versions"]}
            if states.get(version) in ("AVAILABLE", "REJECTED"):
                print(
                    f"Version {version} is {states[version]}. Answers by version: {dict(answers)}"
                )
                return
        time.sleep(0.005)
    sys.exit(f"Version {version} was not judged.")


def play(folder: Path) -> None:
    print(f"The first model's accuracy is {train(folder / 'spiral/1'):.0%}.")
    print(f"With its labels mixed up, it is {train(folder / 'bad', shift_labels=1):.0%}.")
    print(f"Retrained on new data, it is {train(folder / 'good', seed=1):.0%}.")
    model = {"name": "spiral", "base_path": f"{folder}/spiral", "rollout": ROLLOUT}
    (folder / "models.json").write_text(json.dumps({"models": [model]}))
    flags = f"--model_config_file={folder}/models.json", f"--state_dir={folder}/state"
    with subprocess.Popen([TENSERVE, "serve", *flags, *sys.argv[1:]]) as server:
        try:
            tenserve("wait", "spiral", "--url", URL, "--timeout=120")
            for version, export in ((2, "bad"), (3, "good")):
                tenserve("publish", folder / export, folder / "spiral")
                send_traffic_until_judged(version)
            tenserve("status", "--url", URL)
        finally:
            server.terminate()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        play(Path(scratch))
