"""The status line, which shows the GPU and the result of the cross-check with the DSL."""

from __future__ import annotations

from textual.content import Content
from textual.widgets import Static

from inspector.tui.models.sheet_evaluation import ResultDescription
from layouts.hardware.devices import GpuDetection


def _format_gpu_variants(detection: GpuDetection) -> list[str]:
    """Return alternative descriptions of the first GPU in `detection`, longest first."""
    gpu, other_count = detection.default_device, len(detection.devices) - 1
    if gpu is None:
        return [f"No GPU ({detection.unavailable_reason})"]
    brief = f"{gpu.name}, compute capability {gpu.capability_text}"
    suffix = f" (+{other_count} more: ctrl+p, GPUs)" if other_count > 0 else ""
    return [
        f"{brief}, {gpu.architecture}, {gpu.memory_text}, driver {gpu.driver_version}{suffix}",
        brief + suffix,
    ]


class StatusLine(Static):
    """A one-line display of the detected GPU and of the current table's cross-check."""

    def __init__(self) -> None:
        super().__init__()
        self.detection: GpuDetection | None = None
        self._text = ""

    def update_status(self, description: ResultDescription | None) -> None:
        """Show the GPU and the cross-check of `description`, in the longest form that fits.

        A failed cross-check comes first, so that it is not truncated.
        """
        cross_check = description.cross_check if description else None
        has_failed = bool(cross_check and cross_check.status in ("disagrees", "no answer"))
        dsl_variants = (
            [cross_check.format_summary(), cross_check.format_summary(brief=True)]
            if cross_check
            else [""]
        )
        variants = [
            " │ ".join(filter(None, (dsl_text, gpu_text) if has_failed else (gpu_text, dsl_text)))
            for gpu_text in (_format_gpu_variants(self.detection) if self.detection else [""])
            for dsl_text in dsl_variants
        ]
        text = next(
            (variant for variant in variants if len(variant) <= self.size.width), variants[-1]
        )
        if text != self._text:
            self._text = text
            self.set_class(has_failed, "-disagrees")
            self.update(Content(text), layout=False)
