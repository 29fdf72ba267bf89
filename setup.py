from pathlib import Path

from setuptools import find_packages, setup

setup(
    name="fs-compat",
    version="0.5.0",  # Above fairscale's last, so that a migrated check of the version still passes.
    description="The way off fairscale: its API on torch's own FSDP, and a codemod that rewrites it to plain torch",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    keywords=["fairscale", "pytorch", "fsdp", "distributed training", "migration", "codemod", "checkpoints"],
    classifiers=[
        "Development Status :: 4 - Beta",
        "Environment :: Console",
        "Intended Audience :: Developers",
        "Intended Audience :: Science/Research",
        "Operating System :: POSIX :: Linux",
        "Programming Language :: Python :: 3 :: Only",
        *(f"Programming Language :: Python :: 3.{minor}" for minor in range(10, 14)),
        "Topic :: Scientific/Engineering :: Artificial Intelligence",
        "Topic :: System :: Distributed Computing",
        "Typing :: Typed",
    ],
    python_requires=">=3.10",
    packages=find_packages(include=["fs_compat*", "codemods*"]),
    package_data={
        "fs_compat": ["py.typed"],
        "fs_compat._install": ["path/*.py", "path/*/METADATA"],
        "codemods": ["py.typed"],
        "codemods.verify": ["*.html", "*.css"],
    },
    # torch needs numpy to send objects between ranks, and does not require it. fairscale did.
    install_requires=["libcst>=1.4", "numpy", "packaging>=22", "pathspec>=1.1", "ruff>=0.9", "tomlkit>=0.15.3"],
    extras_require={
        "torch": ["torch>=2.8", "numpy"],
        "fairscale": ["fairscale==0.4.13"],
        "test": ["hatchling", "pytest", "pytest-xdist", "safetensors"],
        "lint": ["mypy==2.5.0", "ruff==0.17.8"],
    },
    entry_points={"console_scripts": ["fs-migrate = codemods.cli:main"]},
)
