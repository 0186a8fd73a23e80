"""Makes the CUDA call on each line of standard input, and prints its code and results."""

import ctypes
import sys

cuda = ctypes.CDLL("libcuda.so.1")
for line in sys.stdin:
    function, *words = line.split()
    values = [ctypes.c_uint64(0 if word == "out" else int(word)) for word in words]
    pairs = list(zip(words, values, strict=True))
    code = cuda[function](*(ctypes.byref(value) if word == "out" else value for word, value in pairs))
    print(code, *(value.value for word, value in pairs if word == "out"), flush=True)
