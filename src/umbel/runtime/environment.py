"""The environment in which an app runs."""

from collections.abc import Mapping

_THREAD_COUNTS = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "RAYON_NUM_THREADS",
    "POLARS_MAX_THREADS",
    "TF_NUM_INTRAOP_THREADS",
    "TF_NUM_INTEROP_THREADS",
)

_ALWAYS = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "MKL_DYNAMIC": "FALSE",  # or the thread count would depend on the machine after all
    "PYTHONIOENCODING": "utf-8:backslashreplace",
}

_UNLESS_SET = {
    "PYTHONHASHSEED": "0",  # the order of a set of strings can reach the weights
    # Or PyTorch's products round by where a matrix begins, and so by a client's place in its group.
    "MKL_CBWR": "AUTO",
    # Huge pages for large blocks. Each training step maps and frees its tensors anew, and filling
    # them 4 kB at a time can take longer than the arithmetic.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
    "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # as NVML counts, and not the fastest GPU first
    # TensorFlow and JAX would each take nearly all of a GPU at once.
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
}


def app_environment(inherited: Mapping[str, str], threads: int) -> dict[str, str]:
    """The variables for the server and all workers. Libraries read them when they are loaded."""
    return {**_UNLESS_SET, **inherited, **_ALWAYS, **dict.fromkeys(_THREAD_COUNTS, str(threads))}
