"""Three top-level folders are installed inside `hlo_dialect`, which pyproject.toml cannot say.

A clone has symlinks for them too, for the type checker. The build does not rely on those.
"""

from setuptools import find_namespace_packages, setup

FOLDERS = {"hlo_dialect": "hlo_dialect"} | {
    f"hlo_dialect.{folder}": folder for folder in ("interpreters", "passes", "tools")
}
found = {
    f"{package}.{inner}"
    for package, folder in FOLDERS.items()
    for inner in find_namespace_packages(folder)
}
setup(packages=sorted(found | FOLDERS.keys()), package_dir=FOLDERS)
