"""The three ways in which longrein fails, told apart by whose move is next."""


class InputError(ValueError):
    """The user gave something that cannot work. The message names the place and the cause. Exit status 2."""


class JobError(RuntimeError):
    """A job cannot go on. The message says why, and what to do. Exit status 1."""


class Fault(Exception):
    """An episode failed for a reason that is not the policy's, so it is void and never scored."""
