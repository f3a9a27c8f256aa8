"""The private names of Umbel that tests of whole runs replace, all in one place."""

EXIT_GRACE_SECONDS = "umbel.simulation.engine_process._EXIT_GRACE_SECONDS"
GPU_DEVICE_FILES = "umbel.flower.app.determinism.GPU_DEVICE_FILES"
POLLING_PATIENCE_SECONDS = "umbel.flower.app.wait_detector._MAX_WAIT_SECONDS"
VMSTAT_PATH = "umbel.profiling.machine._VMSTAT"


def patch_in_app(name, expression):
    """A line for an app, which replaces `name` in the engine. It fails if the name has moved."""
    return f'__import__("unittest.mock").mock.patch({name!r}, {expression}).start()'
