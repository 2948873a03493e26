"""The Privacy Pass issuer: it knows accounts and signs blindly, so it cannot know their tokens."""
