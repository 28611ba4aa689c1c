"""Moves the embedded Ray's processes, and shared replicas, off the first CPU during loads.

The other workers get short time slices meanwhile, so that a call seldom waits behind a load.
Only then: either measure costs a saturated server about a tenth of its calls.
"""

import os
from contextlib import suppress

import psutil

from deployments import ray_private
from deployments.environment import server_cpus
from serving import priority


class Housekeeping:
    def __init__(self) -> None:
        self._aside: set[int] | None = None  # A forerunner may have left them either way.
        self._prompt: set[int] = set()

    def step_aside(self, loaders: frozenset[int] | None) -> None:
        """Blocks. Workers that the raylet starts meanwhile inherit its CPUs."""
        if not (cpus := server_cpus()) or (loaders is None and self._aside == set()):
            return
        raylet = psutil.Process(os.getppid())
        siblings = psutil.Process(raylet.ppid()).children()
        core = {each.pid for each in siblings if each.name() in ("raylet", "gcs_server")}
        own = core | {os.getpid(), raylet.ppid(), ray_private.controller_pid()}
        workers = {each.pid for each in raylet.children()}  # A pid that has ended may be reused.
        aside = set() if loaders is None else own | (loaders & workers)
        prompt = set() if loaders is None else workers - aside
        before = own | workers if self._aside is None else self._aside & (own | workers)
        for pid in workers if self._aside is None else (self._prompt ^ prompt) & workers:
            with suppress(psutil.NoSuchProcess):
                priority.set_prompt(pid, pid in prompt)
        for pid in (before - aside) | (aside - (self._aside or set())):
            with suppress(psutil.NoSuchProcess):
                priority.move_process(pid, priority.all_but_one(cpus) if pid in aside else cpus)
        self._aside, self._prompt = aside, prompt
