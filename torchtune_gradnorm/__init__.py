"""Exact global gradient norms, clipping, per-layer statistics and guards for PyTorch."""

# Every Python process imports this file for `import_hook`, so it imports nothing, not even typing.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from torchtune_gradnorm.errors import NonFiniteGradientError, SettingError
    from torchtune_gradnorm.monitor import GradMonitor, Mean, clip_grad_norm_, get_total_norm

__all__ = [
    "GradMonitor",
    "Mean",
    "NonFiniteGradientError",
    "SettingError",
    "clip_grad_norm_",
    "get_total_norm",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from torchtune_gradnorm import errors, monitor

        return getattr(errors if name.endswith("Error") else monitor, name)
