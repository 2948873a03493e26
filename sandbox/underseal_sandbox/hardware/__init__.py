"""Simulated hardware: real formats, signed under roots of its own. It protects nothing."""

from underseal_sandbox.hardware.factory import Factory
from underseal_sandbox.hardware.images import image
from underseal_sandbox.hardware.vm import Vm

__all__ = ["Factory", "Vm", "image"]
