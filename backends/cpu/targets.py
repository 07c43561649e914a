"""Instruction sets. A kernel is compiled for one by its name, and never for "this machine"."""

# For each architecture: clang's flags for each feature, best first. cpu/probe.h gives their bits.
FLAGS = {
    "x86_64": {
        "vnni": ("-march=x86-64-v4", "-mprefer-vector-width=512", "-mavx512vnni"),
        "avxvnni": ("-march=x86-64-v3", "-mavxvnni"),
        "avx512": ("-march=x86-64-v4", "-mprefer-vector-width=512"),
        "avx2": ("-march=x86-64-v3",),
        "portable": ("-march=x86-64",),
    },
    "aarch64": {
        "i8mm": ("-march=armv8.2-a+dotprod+i8mm",),
        "sdot": ("-march=armv8.2-a+dotprod",),
        "portable": ("-march=armv8-a", "-mno-outline-atomics"),
    },
}
ARCHITECTURES = {"x86_64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}  # by uname's name
SYSTEMS = {"linux": "linux-gnu", "darwin": "apple-macos11"}  # by sys.platform


def features(arch: str, bits: int) -> frozenset[str]:
    return frozenset(name for k, name in enumerate(FLAGS[arch]) if bits >> k & 1) | {"portable"}
