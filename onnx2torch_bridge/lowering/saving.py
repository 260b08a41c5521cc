"""Saved modules name `restore` by this path. Importing `converted` registers what it makes."""

from ..module import converted as converted
from ..module.saving import restore as restore
