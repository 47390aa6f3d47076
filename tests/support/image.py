"""Builds a likeness of vllm/vllm-openai, after docker/Dockerfile in vLLM's source distribution.

It has Python 3.14 with no virtual environment, CUDA 13.2's compiler, uv, no git, the image's
variables and a /dev/shm of its own. It differs from the image in these ways:

- It uses this machine's distribution and C++ compiler, and Docker's limits do not apply.
- Its Python comes from conda-forge, its toolkit from NVIDIA's wheels, and its torch is built for
  CUDA 13.0.
- flashinfer-jit-cache and flashinfer-cubin have the real layout and no kernels, so no case of
  trtllm-gen runs.
"""

import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

import uv

from pytest_vllm_guard.hardware.variables import QUIET_VARIABLES

PYTHON, CUDA, NCCL = "3.14", "13.2.1", "2.31.2"
DEFAULT_SHARED_MEMORY = "64m"

_TOOLKIT = f"cuda-toolkit[cccl,crt,cublas,cudart,curand,nvcc,nvrtc,nvvm]=={CUDA}"
_ABSENT = re.compile(r"git(-.*)?|ninja|nvcc|pip.*|python3?(-config)?")
# These say how this machine reaches its package index.
_KEPT = re.compile(r"(UV|PIP)_(?!FIND_LINKS).*|SSL_CERT_.*|.*_proxy|REQUESTS_CA_BUNDLE", re.I)

_CUBINS = """
from pathlib import Path
__version__ = "{version}"
def get_cubin_dir():
    return str(Path(__file__).parent / "cubins")
"""
_JIT_CACHE = """
from pathlib import Path
from types import SimpleNamespace
__version__ = "{version}+cu132"
def get_jit_cache_providers():
    folder = Path(__file__).parent / "jit_cache"
    return [SimpleNamespace(
        provider_id="sm100a", distribution="flashinfer-jit-cache-sm100a", version=__version__,
        jit_cache_dir=folder, cuda_architectures=["sm100a"],
        modules=[module.name for module in folder.iterdir()],
    )]
"""
# FlashInfer's own recipe names the modules that its wheel has for the commonest heads.
_PREBUILT_NAMES = """
import torch
from flashinfer.aot import gen_fa2
for kind in (torch.bfloat16, torch.float16):
    print(*(spec.name for spec in gen_fa2(kind, kind, 128, 128, False, False)))
"""


@dataclass(frozen=True)
class Image:
    root: Path

    @property
    def python(self):
        return self.root / "usr/bin/python3"

    @property
    def packages(self):
        return self.root / f"usr/lib/python{PYTHON}/site-packages"

    @property
    def variables(self):
        root, cuda = self.root, self.root / "cuda"
        return {
            **{name: value for name, value in os.environ.items() if _KEPT.fullmatch(name)},
            "HOME": f"{root}/root",
            "PATH": f"{cuda}/bin:{root}/usr/bin:{root}/bin",
            "CUDA_HOME": str(cuda),
            "CUDA_VERSION": CUDA,
            "LD_LIBRARY_PATH": f"/usr/local/nvidia/lib64:{cuda}/lib64:{cuda}/lib64:",
            "TORCH_CUDA_ARCH_LIST": "7.5 8.0 8.6 8.9 9.0 10.0 11.0 12.0",
            "UV_CACHE_DIR": _output(uv.find_uv_bin(), "cache", "dir"),
            "UV_COMPILE_BYTECODE": "1",
            "UV_INDEX_STRATEGY": "unsafe-best-match",
            "UV_LINK_MODE": "copy",
            "UV_OVERRIDE": f"{root}/uv-overrides.txt",
            "VLLM_BUILD_COMMIT": "unknown",
            "VLLM_BUILD_PIPELINE": "local",
            "VLLM_BUILD_URL": "",
            "VLLM_CUDA_COMPATIBILITY_PATH": f"{cuda}/compat",
            "VLLM_ENABLE_CUDA_COMPATIBILITY": "0",
            "VLLM_IMAGE_TAG": "local/vllm-openai:dev",
            "VLLM_USAGE_SOURCE": "production-docker-image",
            # The image has none of the rest. They keep our tests off the network.
            **QUIET_VARIABLES,
            "FLASHINFER_NO_DOWNLOAD": "1",
            "UV_PYTHON_DOWNLOADS": "never",
            "VLLM_HAS_FLASHINFER_CUBIN": "1",
        }

    def run(self, command, folder, shared_memory=DEFAULT_SHARED_MEMORY, **variables):
        """Runs a shell's command, with a /dev/shm of its own."""
        mount = f"mount -t tmpfs -o size={shared_memory} shm /dev/shm"
        private = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
        done = subprocess.run(
            [*private, "bash", "-c", f"{mount} && {command}"],
            cwd=folder,
            env=self.variables | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=3000,
            check=False,
        )
        print(f"$ {command}\n{done.stdout}")
        return done


def build(root, vllm):
    """`vllm` is a requirement, such as vllm==0.35.0."""
    image = Image(root)
    (root / "root").mkdir()
    (root / "uv-overrides.txt").write_text(f"nvidia-nccl-cu13=={NCCL}\n")
    conda = ["micromamba", "create", "--quiet", "--yes", "--channel=conda-forge"]
    _output(*conda, f"--prefix={root}/usr", f"python={PYTHON}", "pip")
    _link_the_machines_programs(root / "bin")
    # Links and no bytecode save ten gigabytes and some minutes.
    quickly = {"UV_LINK_MODE": "hardlink", "UV_COMPILE_BYTECODE": "0"}
    install = [uv.find_uv_bin(), "pip", "install", "--quiet", "--python", image.python]
    _output(*install, "uv", vllm, "flashinfer-python", env=image.variables | quickly)
    _output(*install, f"--target={root}/wheels", _TOOLKIT, env=image.variables | quickly)
    _lay_out_the_toolkit(root / "wheels/nvidia/cu13", root / "cuda")
    _stand_in_for_flashinfers_kernels(image)
    return image


def _output(*command, **options):
    return subprocess.check_output(command, text=True, **options).strip()


def _link_the_machines_programs(folder):
    """The distribution's own Python stays under its versioned name, as Ubuntu's does there."""
    folder.mkdir()
    for program in Path("/usr/bin").iterdir():
        if not _ABSENT.fullmatch(program.name):
            (folder / program.name).symlink_to(program)


def _lay_out_the_toolkit(wheels, home):
    wheels.rename(home)
    (home / "lib64").symlink_to("lib")
    for library in list(home.glob("lib/*.so.*")):
        (home / "lib" / f"{library.name.partition('.so')[0]}.so").symlink_to(library.name)
    (home / "lib/stubs").mkdir()
    _write_empty_library(home / "lib/stubs/libcuda.so", "-Wl,-soname,libcuda.so.1")


def _write_empty_library(path, *flags):
    _output("cc", "-shared", "-x", "c", os.devnull, *flags, "-o", path)


def _stand_in_for_flashinfers_kernels(image):
    """The index has neither wheel for this release. Using a prebuilt module fails a case."""
    (metadata,) = image.packages.glob("flashinfer_python-*.dist-info")
    version = metadata.stem.partition("-")[2]
    variables = image.variables | {"FLASHINFER_CUDA_ARCH_LIST": "10.0a"}
    names = _output(image.python, "-c", _PREBUILT_NAMES, env=variables, cwd=image.root).split()
    for package, source in (("flashinfer_cubin", _CUBINS), ("flashinfer_jit_cache", _JIT_CACHE)):
        metadata = image.packages / f"{package}-{version}.dist-info"
        metadata.mkdir()
        fields = f"Metadata-Version: 2.1\nName: {package}\nVersion: {version}\n"
        (metadata / "METADATA").write_text(fields)
        (image.packages / package).mkdir()
        (image.packages / package / "__init__.py").write_text(source.format(version=version))
    (image.packages / "flashinfer_cubin/cubins").mkdir()
    for name in names:
        folder = image.packages / "flashinfer_jit_cache/jit_cache" / name
        folder.mkdir(parents=True)
        _write_empty_library(folder / f"{name}.so")
