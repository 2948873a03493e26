"""The quote that a SecretVM makes at boot: its reportData binds a TLS key, then a GPU nonce.

The VM makes other quotes with the same measurements: one for its signing key and one for its key
service. Only the TLS binding tells them apart for certain, and only a gateway sees that. So a
client relies on the gateway's statement to name the quote.
"""

from underseal_core.errors import VerificationError


def tls_binding(report_data: bytes) -> bytes:
    """The SHA-256 of the attest server's public key or, on older images, of its certificate."""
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
