"""Commands that install what is missing."""

import shlex

# Only names on this list are ever offered for installing. Any other could belong to a stranger.
_PACKAGES = {
    "PIL": "pillow",
    "cv2": "opencv-python-headless",
    "pkg_resources": "'setuptools<81'",
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
    "yaml": "pyyaml",
    **{
        name: name
        for name in [
            "accelerate",
            "datasets",
            "einops",
            "h5py",
            "lightning",
            "matplotlib",
            "numpy",
            "pandas",
            "scipy",
            "sentencepiece",
            "tensorboard",
            "timm",
            "torch",
            "torchaudio",
            "torchvision",
            "tqdm",
            "transformers",
            "wandb",
        ]
    },
}


def advice_on_missing(module: str, python: str = "python") -> str:
    top, dotted = module.partition(".")[::2]
    pip = f"{shlex.quote(python)} -m pip install"
    if top in _PACKAGES and not dotted:
        return f"install it for the Python that runs the job:\n  {pip} {_PACKAGES[top]}"
    submodules = "\n  git submodule update --init --recursive"
    if dotted:
        return (
            f"{top} was found, but not this part of it. Install the version of {top} that the "
            f"code was written for, or if it is an empty git submodule, fill it:{submodules}"
        )
    return (
        f"install the package that provides it, with `{pip} PACKAGE`. If it is part of the "
        f"project, run from the project's folder, and fill any empty git submodule:{submodules}"
    )
