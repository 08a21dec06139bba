"""Who takes part."""

from dataclasses import dataclass, field

REVISION = "revision"  # the contender that --against adds


@dataclass(frozen=True)
class Contender:
    label: str
    adapter: str  # "module.Class" in this package
    options: dict[str, object] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    replay_only: bool = False

    @property
    def is_peer(self) -> bool:
        return self.adapter.startswith("peers.")

    @property
    def is_ours(self) -> bool:
        return self.adapter == "adapters.Ours"


def _extra(name: str, method: str) -> Contender:
    return Contender(f"sb3-extra-buffers {name}", "peers.ExtraBuffers", {"method": method})


CONTENDERS = {
    "ours": Contender("sb3buf", "adapters.Ours"),
    "ours-1": Contender("sb3buf, one thread", "adapters.Ours", environment={"SB3BUF_THREADS": "1"}),
    "stock": Contender("stock SB3", "adapters.Stock"),
    "stock-optimized": Contender("SB3 optimize_memory_usage", "adapters.Stock", {"optimize": True}, replay_only=True),
    "extra-zstd": _extra("zstd3", "zstd3"),
    "extra-rle": _extra("rle-jit", "rle-jit"),
    "extra-gzip": _extra("gzip9", "gzip9"),
    "cpprb": Contender("cpprb", "peers.Cpprb"),
    "torchrl": Contender("TorchRL", "peers.TorchRL"),
    "tianshou": Contender("Tianshou", "peers.Tianshou"),
}
