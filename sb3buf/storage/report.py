"""The report of what a buffer holds."""

from dataclasses import dataclass, field

from tabulate import tabulate

from sb3buf.storage.budget import format_bytes

_HEADER = ["key", "stored", "uncompressed", "ratio", "codec"]
_ALIGNMENT = ["left", "right", "right", "right", "left"]


@dataclass(frozen=True, repr=False)
class MemoryReport:
    """What a buffer holds for observations, as its ``memory_report()`` gives it. It prints as a table."""

    stored: int  #: The bytes that are held.
    uncompressed: int  #: The bytes that plain arrays take for the same steps.
    codec: str  #: How new frames are being stored, in words.
    batch_bytes: int = 0  #: The memory of recent batches, kept for the next ones. It is not part of ``stored``.
    keys: dict[str, "MemoryReport"] = field(default_factory=dict)  #: A report for each key.
    device_bytes: int = 0  #: The copy that ``decode_on="gpu"`` keeps on the device. It is not part of ``stored``.
    disk_bytes: int = 0  #: The part of ``stored`` that lies in files, and so takes no memory.

    @property
    def ratio(self) -> float:
        """``uncompressed`` divided by ``stored``."""
        return self.uncompressed / self.stored if self.stored else 1.0

    def __repr__(self) -> str:
        # The header goes in as a row, since tabulate would pad a real one.
        table = tabulate([_HEADER, *self._rows()], tablefmt="plain", colalign=_ALIGNMENT, disable_numparse=True)
        return "\n".join([table, *self._notes()])

    def _repr_html_(self) -> str:
        table = tabulate(self._rows(), _HEADER, "html", stralign=None, disable_numparse=True)
        return table + " ".join(f"<small>{note}</small>" for note in self._notes())

    def _rows(self) -> list[list[str]]:
        parts = list(self.keys.items())
        if len(parts) != 1:
            parts.append(("total", self))
        rows = []
        for name, part in parts:
            codec = "" if part.keys else part.codec
            rows.append(
                [name, format_bytes(part.stored), format_bytes(part.uncompressed), f"{part.ratio:,.1f}×", codec]
            )
        return rows

    def _notes(self) -> list[str]:
        sizes = {
            "Of that, files on disk hold": self.disk_bytes,
            "Decoded batches reuse another": self.batch_bytes,
            "The copy on the GPU takes": self.device_bytes,
        }
        return [f"{text} {format_bytes(size)}." for text, size in sizes.items() if size]
