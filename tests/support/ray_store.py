"""python -m tests.support.ray_store ADDRESS: the values that Ray, and so Redis, would keep."""

import sys

from ray._raylet import GcsClient

gcs = GcsClient(address=sys.argv[1])
for namespace in (b"tenserve", b"serve", b"fun", b"session"):
    for key in gcs.internal_kv_keys(b"", namespace):
        sys.stdout.buffer.write(gcs.internal_kv_get(key, namespace) or b"")
