"""Saved modules name `restore` by this path."""

from ..module.saving import restore as restore
