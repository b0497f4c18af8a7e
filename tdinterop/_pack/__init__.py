"""Joining rows of tokens into packs, and cutting packs into rows."""
