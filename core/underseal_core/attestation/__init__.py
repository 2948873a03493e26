"""Offline verification of TDX, SEV-SNP, NVIDIA and SecretVM evidence."""
