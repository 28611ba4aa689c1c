"""Flushes subnormal floats to zero on the calling thread, as TensorFlow's own threads do."""

import ctypes
import platform

_LIBM = ctypes.PyDLL("libm.so.6")
_Environment = ctypes.c_uint32 * 8  # Room for glibc's fenv_t.
# The word of fenv_t that holds the control register, and the bits to set in it.
_FLUSH_BITS = {"x86_64": (7, 0x8040), "aarch64": (0, 1 << 24)}
CAN_FLUSH = platform.machine() in _FLUSH_BITS

set_mode = _LIBM.fesetenv
USUAL, FLUSHING = _Environment(), _Environment()
for mode in (USUAL, FLUSHING):
    _LIBM.fegetenv(mode)
if CAN_FLUSH:
    word, bits = _FLUSH_BITS[platform.machine()]
    FLUSHING[word] |= bits
