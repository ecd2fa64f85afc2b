"""What `omni-rt info` prints."""

from collections.abc import Mapping
from importlib.metadata import PackageNotFoundError, version

from omni_kernels import attention_backends
from omni_platforms import PLATFORMS, choose_devices, platform_of
from omni_platforms.collectives import choose_collective_backend

PUBLISHED_HEAD_DIM = 128
PACKAGES = ("omni-rt", "torch", "triton", "transformers", "diffusers")


def package_versions() -> dict[str, str]:
    def find(package: str) -> str:
        try:
            return version(package)
        except PackageNotFoundError:
            return "not installed"

    return {package: find(package) for package in PACKAGES}


def _choice(title: str, reasons: Mapping[str, str | None]) -> list[str]:
    """`reasons` says, best candidate first, why each cannot be used."""
    chosen = next(name for name, why in reasons.items() if why is None)
    others = {name: why or f"usable, but {chosen} is preferred" for name, why in reasons.items()}
    return [f"{title}: {chosen}", *(f"  {name}: {why}" for name, why in others.items() if name != chosen)]


def describe_machine() -> str:
    platform = platform_of(choose_devices(None)[0])
    attention = attention_backends(platform.device, platform.default_dtype, PUBLISHED_HEAD_DIM)
    return "\n".join(
        [
            ", ".join(f"{package} {number}" for package, number in package_versions().items()),
            *_choice("platform", {kind.name: kind.why_absent() for kind in PLATFORMS}),
            f"device: {platform.device} ({platform.describe()})",
            f"dtype: {str(platform.default_dtype).removeprefix('torch.')}",
            *_choice("kernels", {"triton": platform.why_no_triton(), "torch": None}),
            *_choice("attention", attention),
            f"collectives: {choose_collective_backend(platform)}",
        ]
    )
