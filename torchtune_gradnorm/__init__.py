"""Exact global gradient norms, clipping, per-layer statistics and guards for PyTorch."""

# Every Python process imports this file for `import_hook`, so it imports nothing, not even typing.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from torchtune_gradnorm.errors import DivergenceError, NonFiniteGradientError, SettingError
    from torchtune_gradnorm.monitor import GradMonitor, Mean, clip_grad_norm_, get_total_norm
    from torchtune_gradnorm.records.history import read_metrics

__all__ = [
    "DivergenceError",
    "GradMonitor",
    "Mean",
    "NonFiniteGradientError",
    "SettingError",
    "clip_grad_norm_",
    "get_total_norm",
    "read_metrics",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from importlib import import_module

        home = "errors" if name.endswith("Error") else "monitor"
        home = "records.history" if name == "read_metrics" else home
        return getattr(import_module(f"{__name__}.{home}"), name)
