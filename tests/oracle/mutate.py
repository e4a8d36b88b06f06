"""Read 10,000 damaged copies of some .bin files, in 1 GB and 100 s of CPU, and print how many were refused."""

import random
import resource
import sys
from pathlib import Path

from ctrl_ft.messages.errors import InputError
from ctrl_ft.weights.torch_pickle import TorchFiles

resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))
resource.setrlimit(resource.RLIMIT_CPU, (100, 100))
originals, path = [Path(name).read_bytes() for name in sys.argv[1:]], Path(sys.argv[1]).with_name("mutated")
rng, refused = random.Random(0), 0
for _ in range(10_000):
    data = bytearray(rng.choice(originals))
    for _ in range(rng.randint(1, 4)):
        at, size = rng.randrange(len(data)), rng.choice([1, 1, 4, 8])
        data[at : at + size] = rng.choice(
            [rng.randbytes(size), b"\xff" * size, b"\x7f" * size, b"", data[at : at + size] * 2]
        )
    path.write_bytes(data[: rng.randrange(len(data))] if rng.random() < 0.05 else data)
    try:
        tensors = TorchFiles([path])
        for name in tensors.names:
            tensors[name].tobytes()
    except InputError:
        refused += 1
print(refused)
