"""A lookup table that does what the file `fault` beside it says. Its load waits for `../closed`."""

import os
import threading
import time
from dataclasses import replace

from serving.loaders.lookup_table import LookupTableLoader


class FaultyLoader(LookupTableLoader):
    def inspect(self, files, read, options):
        return replace(super().inspect(files, read, options), uses_gpu=read("fault") == b"gpu")

    def load(self, path, options):
        fault = (path / "fault").read_text()
        if fault == "crash":
            os.abort()
        if fault == "hang":
            threading.Event().wait()
        if fault == "raise":
            raise KeyError("at load")
        while (path.parent / "closed").exists():
            time.sleep(0.05)
        table = super().load(path, options)
        run = table.run

        def faulty_run(signature, inputs, outputs):
            if fault == "crash on 13" and 13 in inputs["keys"]:
                os.abort()
            if fault == "hang on 13" and 13 in inputs["keys"]:
                threading.Event().wait()
            if fault == "raise on 13" and 13 in inputs["keys"]:
                raise KeyError(f"payload {13 * 1000}")
            if fault == "wait":
                threading.Event().wait(0.1)
            return run(signature, inputs, outputs)

        table.run = faulty_run
        return table
