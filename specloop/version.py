"""The version of specloop and of its kernels, which ship in one wheel. The build reads it from here."""

__version__ = "0.2.0"
