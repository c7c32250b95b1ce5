"""Builds the tap: a plain shared library, which jobs load and Python does not."""

from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext


class BuildIfPossible(build_ext):
    def build_extensions(self):
        """Without a compiler the tap is left out. An editable install would still try to link to it."""
        super().build_extensions()
        self.extensions = [
            extension for extension in self.extensions if Path(self.get_ext_fullpath(extension.name)).exists()
        ]


TAP = Extension(
    "tasktap.tap.libtasktap",
    sorted(map(str, Path("pipeline/tap").glob("*.c"))),
    depends=["pipeline/tap/tap.h"],
    libraries=["dl", "pthread"],
    extra_compile_args=["-std=gnu11", "-O2", "-fvisibility=hidden"],
    extra_link_args=["-Wl,-z,nodelete"],
    py_limited_api=True,
    optional=True,
)

# The four source directories install as one package.
PACKAGE_DIRECTORIES = {
    "tasktap": "pipeline",
    "tasktap.schemas": "schemas",
    "tasktap.scripts": "scripts",
    "tasktap.workers": "workers",
}
PACKAGES = [
    *PACKAGE_DIRECTORIES,
    *(
        f"{package}.{subpackage}"
        for package, directory in PACKAGE_DIRECTORIES.items()
        for subpackage in find_packages(directory)
    ),
]

setup(
    packages=PACKAGES,
    package_dir=PACKAGE_DIRECTORIES,
    ext_modules=[TAP],
    cmdclass={"build_ext": BuildIfPossible},
)
