"""Compile every Triton kernel for a GPU that is not there, with the arguments of real launches.

`python ahead_of_time.py ARCHITECTURE` prints what the machine code of each is like, as JSON.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections import Counter

import torch
import triton
from triton.backends.compiler import GPUTarget

from thinwire.kernels import gpu, self_check


class AbsentGpu:
    def __init__(self, architecture):
        self.get_current_target = lambda: GPUTarget("cuda", architecture, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda _: 0


def describe(compiled):
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "instructions": Counter(
            re.findall(r"^\s+(?:@!?%p\d+\s+)?([a-z]+\.[\w.]+)", compiled.asm["ptx"], re.M)
        ),
    }


def main():
    triton.runtime.driver.set_active(AbsentGpu(int(sys.argv[1])))
    run, variants = triton.JITFunction.run, {}

    def only_compile(kernel, *arguments, warmup, **options):
        name = f"{kernel.__module__.rpartition('.')[2]}.{kernel.__name__}"
        variants.setdefault(name, set()).add(run(kernel, *arguments, warmup=True, **options))

    triton.JITFunction.run = only_compile
    for each in self_check._TRIALS.values():
        list(each(self_check._Inputs(gpu, torch.device("cpu"))))
    print(json.dumps({name: [*map(describe, found)] for name, found in variants.items()}))


if __name__ == "__main__":
    main()
