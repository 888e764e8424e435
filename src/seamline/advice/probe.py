"""Times the compiled kernels and the shared-memory transport. `local.py` runs it in a process of its own."""

import json
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import torch

from seamline.kernels.cpu.backend import CpuBackend
from seamline.kernels.operands import Matrix, Rows
from seamline.kernels.program import Op, Program
from seamline.transport.interface import Route, Topology
from seamline.transport.shared_memory import SharedMemoryTransport, SharedRegion, Waiting
from seamline.transport.status_table import StatusTable

WIDTH = 1024
STREAMED_BYTES = 384 << 20  # well beyond a last-level cache
PREFILL_ROWS = 256
REPEATS = 100  # of an op too short to time alone


def measure(threads: int, cores: Sequence[int] | None, dtype: str) -> dict[str, object]:
    resident = _resident_bytes()
    links = _links() if threads > 1 else {}
    backend = CpuBackend(threads, cores, dtype)

    def matmuls(matrices: Sequence[Matrix], rows: int, samples: int = 9) -> float:
        ops: list[Op] = []
        x, out = _rows(rows, matrices[0].inputs), _rows(rows, matrices[0].outputs)
        for matrix in matrices:
            backend.kernels(ops, 1.0).matmul(x, matrix, out)
        program = backend.program(ops)
        return median(_once(program) for _ in range(samples)) / len(matrices)

    def matrix(format: str, width: int = WIDTH) -> Matrix:
        data = backend.pack([weights[:width, :width]], (1, width, width), format, 32, gated=False)
        return Matrix(data, width, width, format, 32)

    weights = torch.ones(WIDTH, WIDTH)
    kernel = matmuls([matrix("bfloat16", 64)] * REPEATS, 1)
    streamed = [matrix("bfloat16") for _ in range(STREAMED_BYTES // (2 * WIDTH**2))]
    formats = ("bfloat16", "float16", "float32", "int8", "int4")
    flops = 2 * PREFILL_ROWS * WIDTH**2
    return links | {
        "common_gb": resident / 1e9,
        "kernel_us": kernel * 1e6,
        "memory_gb_per_s": 2 * WIDTH**2 / (matmuls(streamed, 1, samples=61) - kernel) / 1e9,
        "tflops": {format: flops / matmuls([matrix(format)], PREFILL_ROWS) / 1e12 for format in formats},
    }


def _links() -> dict[str, float]:
    """All-reduces between two ranks, which are threads here: of one row, and of a prefill's."""
    segment, status_table = SharedRegion(Topology(2, ((0, 1),), 4 * PREFILL_ROWS * WIDTH)), StatusTable.create(2)

    def rank(number: int) -> list[float]:
        backend = CpuBackend(1, None, "float32")
        transport = SharedMemoryTransport(segment, number, status_table.rank_status(number), Waiting.SPIN)
        seconds = []
        for rows, repeats in ((1, REPEATS), (PREFILL_ROWS, 4)):
            transfer = transport.all_reduce(Route((0, 1), 0, "probe"), _rows(rows, WIDTH))
            program = backend.program([transfer.start, transfer.wait] * repeats)
            seconds.append(min(_once(program) for _ in range(15)) / repeats)
        return seconds

    with ThreadPoolExecutor(2) as pool:
        (latency, long), _ = pool.map(rank, range(2))
    return {"link_us": latency * 1e6, "link_gb_per_s": 4 * PREFILL_ROWS * WIDTH / long / 1e9}


def _rows(count: int, width: int) -> Rows:
    return Rows(torch.zeros(count, width), torch.tensor(count, dtype=torch.int32))


def _once(program: Program) -> float:
    start = time.perf_counter()
    program.run()
    return time.perf_counter() - start


def _resident_bytes() -> int:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return 1024 * int(status["VmRSS"].split()[0])


if __name__ == "__main__":
    torch.set_num_threads(1)  # PyTorch's own threads would spin against the kernels'
    print(json.dumps(measure(*json.loads(sys.argv[1]))))
