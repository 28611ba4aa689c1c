"""Arrays that live in a temporary file, and take memory only while they are being read."""

import mmap
import tempfile
from collections.abc import Sequence

import numpy as np

from serving.core.tensors import Tensor

_ALIGNMENT = 64  # TensorFlow copies an array that starts anywhere else.


class Paged:
    def __init__(self, arrays: Sequence[Tensor]) -> None:
        with tempfile.TemporaryFile() as file:
            starts = []
            for array in arrays:
                starts.append(file.tell())
                file.write(np.ravel(array).view(np.uint8).data)
                file.write(bytes(_ALIGNMENT - array.nbytes % _ALIGNMENT))
            file.flush()
            self._pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        self.arrays: list[Tensor] = [
            np.ndarray(array.shape, array.dtype, self._pages, start)
            for array, start in zip(arrays, starts, strict=True)
        ]

    def evict(self) -> None:
        self._pages.madvise(mmap.MADV_DONTNEED)
