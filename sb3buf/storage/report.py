"""What a buffer holds."""

import html
from dataclasses import dataclass, field

from sb3buf.storage.budget import format_bytes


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
        rows = self._rows()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join([name.ljust(widths[0]), *map(str.rjust, sizes, widths[1:]), codec]).rstrip()
            for name, *sizes, codec in rows
        ]
        return "\n".join(lines + self._note())

    def _repr_html_(self) -> str:
        def row(cells: list[str], tag: str) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

        head, *body = self._rows()
        table = f"<table><thead>{row(head, 'th')}</thead><tbody>{''.join(row(r, 'td') for r in body)}</tbody></table>"
        return table + " ".join(f"<small>{note}</small>" for note in self._note())

    def _rows(self) -> list[list[str]]:
        parts = [*self.keys.items(), *([] if len(self.keys) == 1 else [("total", self)])]
        return [["key", "stored", "uncompressed", "ratio", "codec"]] + [
            [
                name,
                format_bytes(part.stored),
                format_bytes(part.uncompressed),
                f"{part.ratio:,.1f}×",
                "" if part.keys else part.codec,
            ]
            for name, part in parts
        ]

    def _note(self) -> list[str]:
        notes = {
            "Of that, files on disk hold": self.disk_bytes,
            "Decoded batches reuse another": self.batch_bytes,
            "The copy on the GPU takes": self.device_bytes,
        }
        return [f"{text} {format_bytes(size)}." for text, size in notes.items() if size]
