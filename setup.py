"""Where the packages lie. The metadata is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=[
        *find_packages(include=["syntaxjax*"]),
        "syntaxjax.configs",
        "syntaxjax.configs.studies",
    ],
    # configs/ ships inside the wheel, so that `--config=mlm:tiny` works outside a checkout.
    package_dir={"syntaxjax": "syntaxjax", "syntaxjax.configs": "configs"},
    package_data={
        "syntaxjax": ["py.typed", "__init__.pyi"],
        "syntaxjax.reports": ["page.html"],
    },
)
