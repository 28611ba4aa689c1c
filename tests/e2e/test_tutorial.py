import os
import re
import subprocess

from tests.support.server import BIN, REPOSITORY, free_port


def test_the_tutorial_works_word_for_word(tmp_path):
    """But for its ports."""
    blocks = re.findall(
        r"```(sh|text)\n(.*?)```", (REPOSITORY / "docs/tutorial.md").read_text(), re.S
    )
    rest, script = free_port(), "set -e\ntrap 'kill $(jobs -p) 2> /dev/null; wait' EXIT\n"
    script += "".join(text if kind == "sh" else "echo; echo @@\n" for kind, text in blocks)
    script = script.replace("8501", str(rest))
    script = script.replace(
        "tenserve serve", f"tenserve serve --port={free_port()} --rest_api_port={rest}"
    )
    environment = os.environ | {
        "PATH": f"{BIN}:{os.environ['PATH']}",
        "TENSERVE_URL": f"127.0.0.1:{rest}",
    }
    done = subprocess.run(
        ["bash", "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    expected = [text.strip() for kind, text in blocks if kind == "text"]
    printed = done.stdout.split("@@")
    assert len(printed) == len(expected) + 1, done.stderr[-3000:]
    for wanted, got in zip(expected, printed, strict=False):
        assert wanted in got
