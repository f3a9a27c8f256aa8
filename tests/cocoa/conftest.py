from tests.blas import one_blas_thread  # noqa: F401
