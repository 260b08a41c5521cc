"""The archives of the ONNX model zoo."""

from dataclasses import dataclass
from pathlib import Path

SMALL = (
    *("mnist-1", "mnist-7", "mnist-8", "mnist-12", "super-resolution-10"),
    *("squeezenet1.1-7", "shufflenet-v2-12", "version-rfb-320", "version-rfb-640"),
)
CLASSIC = (
    *("googlenet-9", "caffenet-9", "rcnn-ilsvrc13-9", "mnist-12", "super-resolution-10"),
    *("arcfaceresnet100-8", "emotion-ferplus-8", "mobilenetv2-7", "resnet18-v1-7"),
    *("tinyyolov2-8", "vgg16-7", "bertsquad-10"),
)


@dataclass(frozen=True)
class Archive:
    path: str
    """In the zoo's repository."""
    size: int
    sha256: str

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2].removesuffix(".tar.gz").lower()

    @property
    def tags(self) -> frozenset[str]:
        folders = self.path.lower().replace("_", "-").split("/")[1:-1]
        applies = {
            "small": self.name in SMALL,
            "classic": self.name in CLASSIC,
            "quantised": self.name.endswith(("-int8", "-qdq")),
        }
        extra = (tag for tag, holds in applies.items() if holds)
        return frozenset({"zoo", *folders, *extra} - {"model", "models"})


def archives() -> list[Archive]:
    found, folder = [], ""
    for line in Path(__file__).with_suffix(".txt").read_text().splitlines():
        if line.startswith(" "):
            name, size, sha256 = line.split()
            found.append(Archive(f"validated/{folder}/{name}.tar.gz", int(size), sha256))
        elif not line.startswith("#"):
            folder = line
    return found
