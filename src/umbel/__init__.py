"""Simulate unchanged Flower apps on thousands of profiled clients, and run them on real devices.

The names in `__all__`, and those of `umbel.batched`, `umbel.estimators` and `umbel.stock`, are the
public API. Everything else may change.
"""

# Every command and every worker passes through here, so `api.py` is imported at its first use.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from umbel.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        from importlib import import_module, util

        is_private = name.startswith("_") and name != "__all__"
        # `from umbel import units` asks here before it looks for a module.
        if name.isidentifier() and not is_private and not util.find_spec(f"umbel.{name}"):
            api = import_module("umbel.api")
            if name in ("__all__", *api.__all__):
                return globals().setdefault(name, getattr(api, name))
        raise AttributeError(f"module 'umbel' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__getattr__("__all__")})
