"""Verifies TDX, SEV-SNP and NVIDIA evidence, offline."""
