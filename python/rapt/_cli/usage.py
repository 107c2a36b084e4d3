"""A mistake on the command line gets one line on stderr, and exit status 2."""

from argparse import ArgumentParser
from typing import NoReturn

INTERRUPTED = 130  # the status after Ctrl-C, as shells report it


class UsageError(Exception):
    pass


class Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")
