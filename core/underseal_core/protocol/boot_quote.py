"""The quote that ties a VM to its GPUs: the second half of its reportData is their nonce.

A SecretVM makes it at boot, and on dstack the gateway makes it as it starts. A VM makes other
quotes with the same measurements, and only its gateway can tell them apart for certain. So a
client relies on the gateway's statement to name the quote.
"""

from underseal_core.errors import VerificationError


def tls_binding(report_data: bytes) -> bytes:
    """On SecretVM, the SHA-256 of the attest server's public key or of its certificate."""
    return report_data[:32]


def has_gpu(report_data: bytes) -> bool:
    return any(report_data[32:])


def gpu_nonce(report_data: bytes) -> bytes:
    """The nonce that a boot quote's GPUs must have signed.

    Anyone's GPU will sign any nonce, so it must be one that the VM drew. A VM without a GPU
    leaves zeros here, and a quote for the key service has only the VM's 16-byte id.
    """
    if not any(report_data[48:]):
        raise VerificationError("gpu", "the quote binds no GPU")
    return report_data[32:]
