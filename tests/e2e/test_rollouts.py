"""Splits, shadows and guarded rollouts, with the commands and the page that show them."""

import json
import shutil
import subprocess
from collections import Counter
from urllib.parse import quote

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.e2e.test_lifecycle import Site
from tests.support.models import write_table
from tests.support.server import Traffic, grpc_predict, program, until, write_config

QUICK = {"step_seconds": 1, "min_requests": 25, "shadow_rate": 1, "steps": [25, 50]}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("rollouts")) as site:
        yield site.wait_until_open()


def history(site, model):
    return [
        event["what"]
        for event in json.loads(site.command("history", model, "--json").stdout)["history"]
    ]


def test_bad_versions_answer_no_client_and_a_good_one_promotes_itself(site, exports):
    base = exports.publish(site.folder / "m/1", "tool", 1)
    site.serve("m", rollout=QUICK, isolation="shared")
    site.wait_for("m", 1)
    faults = {"nan": "non-finite", "throws": "errors in", "renamed": "no output y", "slow": "p99"}
    with Traffic(site, "m", threads=4) as traffic:
        for number, (fault, reason) in enumerate(faults.items(), 2):
            exports.publish(base / str(number), "tool", number, fault)
            until(
                lambda: (
                    site.predict("m", ["bad input"])
                    and site.version("m", number)["state"] == "REJECTED"
                )
            )
            assert reason in site.version("m", number)["reason"]
        assert traffic.versions.keys() <= {1, 5}
        assert "REJECTED" in site.command("wait", "m", "--version=5").stderr
        exports.publish(base / "6", "tool", 6)
        until(lambda: site.predict("m", ["bad input"]) and site.available("m") == {1, 6})
        assert site.command("wait", "m", "--version=6").returncode == 0
        traffic.sees(6)
    assert history(site, "m")[-3:] == [
        f"version 6 {what}" for what in ("entered canary 25%", "entered canary 50%", "was promoted")
    ]
    example = site.command("predict", "m").stdout
    assert json.loads(site.command("predict", "m", example).stdout) == {"outputs": [6.0]}
    assert site.command("rollback", "m", "--reason=a drill").returncode == 0
    assert site.predict("m").version == 1


def test_split_shadow_and_labels(site):
    for number in (1, 2, 3):
        write_table(site.folder / "t" / str(number), number)
    table = {"model_platform": "lookup_table", "isolation": "shared"}
    site.serve(
        "t",
        traffic={"1": 50, "new": 50},
        version_labels={"new": 2},
        shadow={"version": 3, "rate": 1},
        **table,
    )
    site.wait_for("t", 1, 2, 3)
    with site.channel() as channel:
        by_rest = [
            site.predict("t", [1], headers={"X-Routing-Key": f"user{i}"}).version for i in range(60)
        ]
        by_grpc = [
            grpc_predict(
                channel, "t", np.array([1]), name="keys", metadata=[("x-routing-key", f"user{i}")]
            )[1]
            for i in range(60)
        ]
    assert by_rest == by_grpc
    assert Counter(by_rest).keys() == {1, 2}
    until(
        lambda: (
            (site.admin("t")["shadow"] or {})["outputs"]["serving_default/values"][
                "largest_difference"
            ]
            == 2
        )
    )
    assert site.request("POST", "/admin/models/t/split", {"shares": {"1": 1}}).status == 403
    assert "no version 9" in site.command("split", "t", "9=100").stderr
    assert (
        site.command("split", "t", "1=0", "2=100").returncode
        == site.command("label", "t", "old", "1").returncode
        == 0
    )
    assert {site.predict("t", [1]).version for _ in range(20)} == {2}
    assert site.predict("t/labels/old", [1]).version == 1
    assert "overrides traffic" in site.command("status").stdout


def test_the_page_shows_names_and_errors_as_text(site):
    name = "<img src=x onerror=\"document.title='owned'\">"
    base = write_table(site.folder / "page/1", 1)
    (base / "2").mkdir()
    write_config(site.config, [{"name": name, "base_path": base, "model_platform": "lookup_table"}])
    site.wait_for(quote(name), 1)
    flags = [
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ]
    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=program("chromium"), args=flags).new_page()
        requests, errors = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", errors.append)
        page.goto(f"http://127.0.0.1:{site.rest_port}/ui")
        expect(page.locator("h2")).to_have_text(name)
        expect(page.locator("#model")).to_contain_text("table.npz is missing")
        reply = subprocess.run(page.locator("pre").inner_text(), shell=True, capture_output=True)
        assert json.loads(reply.stdout)["outputs"]["values"] == [1.0]
        expect(page.locator("polyline")).to_have_count(3, timeout=15_000)
        assert (page.title(), page.locator("img").count(), errors) == ("tenserve", 0, [])
    assert all(url.startswith("http://127.0.0.1:") for url in requests)


def test_a_restart_keeps_rollouts_and_rollbacks(site):
    names = "resumes", "back", "damaged"
    for name in names:
        write_table(site.folder / name / "1", 1), write_table(site.folder / name / "2", 2)
    models = [
        {
            "name": n,
            "base_path": site.folder / n,
            "model_platform": "lookup_table",
            "isolation": "shared",
        }
        for n in names
    ]
    models[0]["rollout"] = QUICK | {"step_seconds": 4}
    write_config(site.config, models)
    for name in names:
        site.wait_for(name, 2)
    for name in names[1:]:
        assert site.command("rollback", name).returncode == 0
    write_table(site.folder / "resumes/3", 3)
    with Traffic(site, "resumes", table=True):
        until(lambda: "version 3 entered canary 25%" in history(site, "resumes"))
    assert site.stop() == 0
    (state,) = site.folder.glob("state/tenserve/damaged-*.json")
    whole = shutil.copy(state, site.folder / "whole")
    state.write_text(state.read_text()[:40])
    site.start().wait_for("back", 1)
    site.wait_for_warning("damaged", "is damaged")
    assert site.predict("damaged", [1]).status == 404
    shutil.copy(whole, state)
    site.wait_for("damaged", 1)
    site.wait_for("resumes", 2)
    with Traffic(site, "resumes", table=True):
        site.wait_for("resumes", 2, 3)
    assert history(site, "resumes").count("version 3 entered shadow") == 1
