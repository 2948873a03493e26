"""A witnessed transparency log, in the formats of RFC 6962 and C2SP."""
